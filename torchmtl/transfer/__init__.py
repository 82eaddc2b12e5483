"""Transfer under model shift: from well-labelled sources to a target with few labels."""
