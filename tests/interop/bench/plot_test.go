package bench

import (
	"errors"
	"fmt"
	"os"
	"strings"
)

var colours = []string{"#9aa0a6", "#e8a33d", "#1a73e8"}

// plot writes an SVG with a group of bars for each link, and in it a bar for each contender.
func plot(path string, mbit [][]float64) error {
	const left, top, bar, gap, perMbit = 190, 64, 16, 16, 9.5
	group := len(contenders)*bar + gap
	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" width="720" height="%d" font-family="sans-serif" font-size="13">`, top+len(links)*group)
	add(`<rect width="100%%" height="100%%" fill="white"/>`)
	add(`<text x="10" y="22" font-weight="bold">One download over an emulated link of 50 Mbit/s, in Mbit/s</text>`)
	for column, contender := range contenders {
		x := left + column*200
		add(`<rect x="%d" y="36" width="12" height="12" fill="%s"/><text x="%d" y="47">%s</text>`, x, colours[column], x+17, contender.about)
	}
	for row, link := range links {
		if len(mbit[row]) != len(contenders) {
			return errors.New("the plot needs every link and every relay")
		}
		y := top + row*group
		add(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left-10, y+(group-gap)/2+4, link.about)
		for column, rate := range mbit[row] {
			add(`<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`, left, y+column*bar, rate*perMbit, bar-2, colours[column])
			add(`<text x="%.1f" y="%d">%.1f</text>`, left+rate*perMbit+5, y+column*bar+12, rate)
		}
	}
	add(`</svg>`)
	return os.WriteFile(path, []byte(svg.String()), 0o644)
}
