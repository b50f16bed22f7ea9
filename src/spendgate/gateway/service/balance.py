"""What `/balance` answers."""

from collections.abc import Sequence

from spendgate.budgets.amounts import Limit, usd_text
from spendgate.gateway.service.tree import BudgetView


def tree_data(tree: Sequence[BudgetView], with_descendants: bool) -> dict[str, object]:
    """Ready for JSON."""
    top, *below = tree
    descendants = [_budget_data(view) | {"parent": view.parent} for view in below]
    return _budget_data(top) | ({"descendants": descendants} if with_descendants else {})


def _budget_data(view: BudgetView) -> dict[str, object]:
    balance, binding = view.balance, view.left
    return {
        "budget": balance.name,
        "resets": balance.resets,
        "cap": _by_limit(balance.caps),
        "spent": _by_limit(balance.spent),
        "held": _by_limit(balance.held),
        "left": _by_limit([binding[limit].amount if limit in binding else None for limit in Limit]),
        "bound_by": {
            limit.name.lower(): {"budget": left.budget, "resets": left.resets} for limit, left in binding.items()
        },
    }


def _by_limit(quantities: Sequence[int | None]) -> dict[str, object]:
    """Dollars are strings, so that they stay exact."""
    return {
        limit.name.lower(): usd_text(quantity) if limit is Limit.USD and quantity is not None else quantity
        for limit, quantity in zip(Limit, quantities, strict=True)
    }
