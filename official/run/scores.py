"""How to read a score: which way is better, and when it may be too good."""


def is_lower_better(metric: str) -> bool:
    """Of losses and errors it is. They are known by their names, such as "abs_error"."""
    return metric.startswith("loss") or metric.endswith(("loss", "error"))


def caveat(trained_on_eval: bool | None, chosen_on_eval: bool) -> str:
    """Why scores may be too good, or "". Whatever shows a score shows this too."""
    if trained_on_eval:
        return "optimistic, since the weights were trained on these examples"
    if chosen_on_eval:
        return "optimistic, since the checkpoint was chosen on these examples"
    if trained_on_eval is None:
        return "in doubt, since the weights' run cannot tell whether it trained on these examples"
    return ""
