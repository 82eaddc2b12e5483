"""A target with more labels. A few are averaged over afresh, which tunes nothing; many keep what was tuned on them."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchmtl.data.rows import Weighing, count_rows
from torchmtl.gp.warp import require_taken
from torchmtl.multitask.unknowns import unseen_levels
from torchmtl.transfer.fitted import FittedTransfer
from torchmtl.transfer.labelled import Labelled
from torchmtl.validation.drift import Drift
from torchmtl.validation.groups import with_new_groups


def updated(fitted: FittedTransfer, given: Labelled, keep_outliers: bool) -> FittedTransfer:
    """See `TransferRegressor.update`. Earlier gross errors stay set aside."""
    state, adapted, warped, count = fitted.state, fitted.adapted, fitted.adapted.warped, count_rows(given.X)
    (view, rows, _), weighing = given.read(fitted.sources, warped.rows.y.device), Weighing(*state["weighing"])
    rows, index = replace(rows, weight=weighing.of(rows.weight, given=given.weighted)), given.seen.index.to(rows.task)
    ids, groups = with_new_groups(state["grouping"]["ids"], given.grouping["ids"], count), adapted.target.groups
    if ids is not None and groups is not None:
        groups = torch.cat([groups, ids[-count:].to(index)[index]])
    earlier, drift = adapted if adapted.target.tuned else None, Drift(len(warped.rows) + len(rows))
    if earlier:
        require_taken(warped.warp, rows.y, rows.task)
        before = adapted.distribution(view)
        scores = (rows.y - before.mean()) / before.std()
        drift = Drift(*state["drift"]).after(scores, unseen_levels(fitted.sources.schema, view.x))
    found = FittedTransfer.learn(fitted.setting, warped.view + view, warped.rows + rows, groups, keep_outliers, earlier)

    sound, (old, new) = state["trust"] > 0, found.state["place"].split([len(warped.rows), len(rows)])
    moved = (len(found.state["trust"]) - 1 + (~sound).cumsum(0)).masked_scatter(sound, old)
    changed = {
        "place": torch.cat([moved[state["place"]], new]),
        "trust": torch.cat([found.state["trust"], state["trust"][~sound]]),
        "index": torch.cat([state["index"], state["rows"] + index]),
        "rows": state["rows"] + count,
        "missing": state["missing"] + given.seen.missing,
        "grouping": state["grouping"] | {"ids": ids, "order": None},
        "weighing": [weighing.factor and weighing.factor * found.state["weighing"][0], weighing.given],
        "drift": list(drift),
    }
    return found._replace(state=state | found.state | changed)
