"""Hit rate against capacity, as an SVG that needs no plotting library."""

import math

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 360, 56, 80, 20, 52
_COLOURS = ("#0b6bcb", "#767676", "#1a7f37")


def _short(tokens: int) -> str:
    power = min(3, int(math.log10(tokens)) // 3)
    return f"{tokens / 1000**power:.3g}{('', 'k', 'M', 'G')[power]}"


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def svg(capacities: list[int], hit_rates: dict[str, list[float]]) -> str:
    """Draw the chart. The capacities are spaced evenly, so each should be twice the one before."""
    tenths = max(1, math.ceil(10 * max(map(max, hit_rates.values()))))
    xs = [_LEFT + (_WIDTH - _LEFT - _RIGHT) * at / (len(capacities) - 1) for at in range(len(capacities))]

    def y(rate: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * 10 * rate / tenths

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tenth in range(tenths + 1):
        parts.append(f'<path d="M{_LEFT} {y(tenth / 10):.1f}H{xs[-1]:.0f}" stroke="#e2e2e2"/>')
        parts.append(_text(_LEFT - 10, y(tenth / 10) + 4, f"{10 * tenth}%", "end"))
    parts += [_text(x, y(0) + 20, _short(tokens)) for x, tokens in zip(xs, capacities, strict=True)]
    parts.append(_text((xs[0] + xs[-1]) / 2, _HEIGHT - 10, "Hit rate against capacity in tokens"))
    for number, ((name, rates), colour) in enumerate(zip(hit_rates.items(), _COLOURS, strict=False)):
        points = [(x, y(rate)) for x, rate in zip(xs, rates, strict=True)]
        line = " ".join(f"{x:.1f},{height:.1f}" for x, height in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{height:.1f}" r="3" fill="{colour}"/>' for x, height in points]
        parts.append(_text(xs[-1] + 12, points[-1][1] + 16 * number, name, "start", colour))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
