"""Formatting numbers for display."""


def format_number(value: float, signed: bool = False, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, and with a plus sign if `signed`."""
    text = f"{float(f'{value:.{digits}g}') + 0:{'+' * signed}g}"
    return text.replace("-", "−")


def round_probability(probability: float) -> float:
    """Round `probability` to the digits that `format_percent` shows."""
    return round(probability, 2 if 0.1 <= probability <= 0.99 else 3)


def format_percent(probability: float) -> str:
    """Format `probability` as a percentage that is never rounded to 0% or 100%."""
    if probability < 0.001:
        return "<0.1%"
    if probability > 0.999:
        return ">99.9%"
    return f"{round_probability(probability) * 100:.3g}%"
