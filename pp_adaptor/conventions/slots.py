"""Says what optimizer slots hold. A slot is a tensor that the optimizer keeps per parameter.

A *role* is a slot's name, such as `moment2_0`.
"""

_SECOND_MOMENT_PREFIXES = ("moment2", "mean_square", "_avg_squared")
"""These are the slots of Adam and Lamb, of RMSProp, and of Adadelta."""


def is_second_moment(role: str) -> bool:
    """Returns whether a slot is an average of squares, which training never makes negative."""
    return role.startswith(_SECOND_MOMENT_PREFIXES)


def is_step_counter(role: str) -> bool:
    """Returns whether a slot is one of Adam's powers of beta, which only count the steps."""
    return "pow_acc" in role
