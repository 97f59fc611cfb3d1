package main

import (
	"cmp"
	"fmt"
	"html"
	"math"
	"os"
	"slices"
	"strings"
	"time"
)

// result is one contestant's scores, one for each round.
type result struct {
	name   string
	scores []score
}

func medianOf[T cmp.Ordered](n int, value func(round int) T) T {
	values := make([]T, n)
	for i := range values {
		values[i] = value(i)
	}
	return median(values)
}

func (r result) rate() float64 {
	return medianOf(len(r.scores), func(i int) float64 { return r.scores[i].perSecond })
}

func (r result) wait() time.Duration {
	return medianOf(len(r.scores), func(i int) time.Duration { return r.scores[i].longestWait })
}

type row struct {
	workload
	ours          result
	floors, peers []result
}

func fastest(results []result) result {
	return slices.MaxFunc(results, func(a, b result) int { return cmp.Compare(a.rate(), b.rate()) })
}

// ratio is the median, over the rounds, of one rate over the fastest peer's.
func (r row) ratio(of result) float64 {
	best := fastest(r.peers)
	return medianOf(len(best.scores), func(i int) float64 { return of.scores[i].perSecond / best.scores[i].perSecond })
}

func (r row) figure(of result) string {
	if r.handOver {
		return fmt.Sprintf("%.2f ms", 1000/of.rate())
	}
	if busy := medianOf(len(of.scores), func(i int) float64 { return of.scores[i].busy }); busy > 0 {
		return fmt.Sprintf("%.0f/s, %.0f%% busy", of.rate(), 100*busy)
	}
	return fmt.Sprintf("%.0f/s", of.rate())
}

func times(ratio float64) string {
	if ratio >= 10 {
		return fmt.Sprintf("%.0fx", ratio)
	}
	return fmt.Sprintf("%.2fx", ratio)
}

func printTable(rows []row) {
	fmt.Println("| workload | remutex | best peer | ratio | longest wait, against the peer with the shortest |\n| --- | --- | --- | --- | --- |")
	for _, r := range rows {
		ratio, best := "**"+times(r.ratio(r.ours))+"**", fastest(r.peers)
		if len(r.floors) > 0 {
			ratio += fmt.Sprintf("; %s (%s)", times(r.ratio(fastest(r.floors))), fastest(r.floors).name)
		}
		var waits string
		if r.instead != nil && r.ours.wait() > 0 {
			waits = r.ours.wait().Round(time.Millisecond).String() // a peer that starves its callers has hardly any that count
		} else if r.oneName && r.clients > 1 {
			ours, theirs := r.ours.wait(), slices.MinFunc(r.peers, func(a, b result) int { return cmp.Compare(a.wait(), b.wait()) }).wait()
			waits = fmt.Sprintf("%v against %v: %s shorter",
				ours.Round(time.Millisecond), theirs.Round(time.Millisecond), times(float64(theirs)/float64(ours)))
		}
		fmt.Printf("| %s | %s | %s (%s) | %s | %s |\n", r.name, r.figure(r.ours), r.figure(best), best.name, ratio, waits)
	}
}

// drawChart draws the headline ratios as bars on a logarithmic scale.
func drawChart(path string, rows []row) error {
	const left, perDecade, top, step = 330, 170, 44, 28
	x := func(ratio float64) float64 { return left + perDecade*math.Log10(max(ratio, 0.55)/0.5) }
	rows = slices.DeleteFunc(rows, func(r row) bool { return !r.headline })
	bottom := top + step*len(rows)
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="800" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="12" y="24" font-weight="bold">Speed of remutex over the best of redsync, redislock and rueidislock (log scale)</text>
`, bottom+28)
	for i, r := range rows {
		ratio := r.ratio(r.ours)
		y := top + step*i
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>
<rect x="%d" y="%d" width="%.0f" height="18" fill="#2b7bba"/><text x="%.0f" y="%[2]d">%[8]s</text>
`, left-8, y+14, html.EscapeString(r.name), left, y, x(ratio)-left, max(x(ratio), x(1))+6, times(ratio))
	}
	fmt.Fprintf(&svg, `<line x1="%.0[1]f" x2="%.0[1]f" y1="%d" y2="%d" stroke="#c33" stroke-dasharray="4"/>
<text x="%.0[1]f" y="%[4]d" text-anchor="middle" fill="#c33">best peer</text>
</svg>
`, x(1), top-6, bottom, bottom+16)
	return os.WriteFile(path, []byte(svg.String()), 0o600)
}
