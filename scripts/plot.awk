# Draws lines of "entries kernel_ns uxdp_ns" as an SVG, with a decade of entries to each step.
function x(row) { return 70 + (row - 1) * 120 }
function y(time) { return 290 - time * 240 / top }
function text(left, baseline, anchor, colour, words) {
    printf "<text x='%d' y='%d' text-anchor='%s' fill='%s'>%s</text>\n", left, baseline, anchor, colour, words
}
function series(column, name, colour,    row, points) {
    for (row = 1; row <= NR; row++) {
        points = points " " x(row) "," y(time[row, column])
        printf "<circle cx='%d' cy='%d' r='3' fill='%s'/>\n", x(row), y(time[row, column]), colour
        text(x(row), y(time[row, column]) - 8, "middle", colour, sprintf("%.0f", time[row, column]))
    }
    printf "<polyline points='%s' fill='none' stroke='%s' stroke-width='2'/>\n", points, colour
    text(x(NR) + 12, y(time[NR, column]) + 4, "start", colour, name)
}
{
    entries[NR] = $1 >= 1e6 ? $1 / 1e6 " million" : $1 / 1e3 ",000"
    time[NR, 2] = $2
    time[NR, 3] = $3
    if ($2 > top) top = $2
}
END {
    print "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='340' font-family='sans-serif' font-size='13'>"
    print "<rect width='640' height='340' fill='white'/><path d='M40 290H590' stroke='#888'/>"
    text(40, 22, "start", "black", "Nanoseconds a packet in the NAT example, by its number of connections")
    for (row = 1; row <= NR; row++) text(x(row), 312, "middle", "#444", entries[row])
    series(2, "kernel", "#b4442c")
    series(3, "uxdp", "#1c64a8")
    print "</svg>"
}
