package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"
)

// This file writes tables and JSON lines that are safe on a terminal.

func printPage(page *bytes.Buffer) error {
	if _, err := page.WriteTo(os.Stdout); err != nil {
		return exit{status: 1, err: err}
	}
	return nil
}

func appendTable(page *bytes.Buffer, rows [][]string) {
	table := tabwriter.NewWriter(page, 0, 0, 2, ' ', 0)
	for _, cells := range rows {
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // writes to a buffer do not fail
	}
	_ = table.Flush()
}

func appendJSON(page *bytes.Buffer, value any) {
	line, _ := json.Marshal(value) // fails only for a year that no token reaches
	// encoding/json lets DEL, C1 and bidirectional controls through.
	for _, r := range string(line) {
		if strconv.IsPrint(r) {
			page.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(page, `\u%04x`, unit)
		}
	}
	page.WriteByte('\n')
}

// printable quotes text that a terminal would not show as it is.
func printable(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || strings.TrimSpace(text) != text {
		return quoted
	}
	return text
}

// milliseconds is a number in JSON, and a duration in a table.
type milliseconds int64

// inMilliseconds rounds up, so that only no time at all is 0.
func inMilliseconds(d time.Duration) milliseconds {
	return milliseconds((d + time.Millisecond - 1).Milliseconds())
}

func (ms milliseconds) String() string { return round(time.Duration(ms) * time.Millisecond).String() }

func round(d time.Duration) time.Duration {
	if d < 10*time.Second {
		return d.Round(100 * time.Millisecond)
	}
	return d.Round(time.Second)
}
