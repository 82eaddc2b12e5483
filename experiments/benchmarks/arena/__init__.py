"""The arena: the product beside a careful analyst's peers, on real tables in three uses."""
