"""The README's chart: each reader's speed on one core, with tf.data as 1."""

READERS = {
    "tfrecord_lite": "#1f6feb",
    "tf.data": "#f0883e",
    "tfx-bsl": "#8b949e",
    "tfrecord": "#c9d1d9",
}
WIDTH, HEIGHT, BASELINE, TALLEST, BAR = 760, 270, 232, 160, 25


def draw(
    over_tf: dict[str, float], over_tfx: dict[str, float], over_tfrecord: dict[str, float]
) -> str:
    """Each argument gives our speed over one peer's, by workload."""
    speeds = {
        name: [ours, 1, ours / over_tfx[name], ours / over_tfrecord[name]]
        for name, ours in over_tf.items()
    }
    scale = TALLEST / max(map(max, speeds.values()))
    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="#fff"/>',
        '<text x="20" y="26" font-size="14" font-weight="bold">'
        "File to batches on one core, relative to tf.data (higher is faster)</text>",
    ]
    left = 20
    for reader, colour in READERS.items():
        label = reader + (", no checksums" if reader in ("tfx-bsl", "tfrecord") else "")
        parts.append(f'<rect x="{left}" y="38" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{left + 16}" y="48">{label}</text>')
        left += 40 + 6 * len(label)
    for group, (name, values) in enumerate(speeds.items()):
        left = 28 + group * (WIDTH - 40) // len(speeds)
        for place, (colour, speed) in enumerate(zip(READERS.values(), values, strict=True)):
            x, height = left + place * BAR, max(1, speed * scale)
            top, figure = BASELINE - height, f"{speed:.1f}" if speed > 0.1 else f"{speed:.2f}"
            size = f'width="{BAR - 2}" height="{height:.0f}"'
            parts.append(f'<rect x="{x}" y="{top:.0f}" {size} fill="{colour}"/>')
            above = f'x="{x + BAR // 2 - 1}" y="{top - 4:.0f}"'
            parts.append(f'<text {above} text-anchor="middle" font-size="10">{figure}</text>')
        parts.append(
            f'<text x="{left + 2 * BAR}" y="{BASELINE + 20}" text-anchor="middle">{name}</text>'
        )
    style = 'font-family="sans-serif" font-size="12" fill="#24292f"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {style}>'
    return "\n".join([head, *parts, "</svg>\n"])
