package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
)

// messages is stderr. It puts the library's words in the command's terms, and keeps out
// passwords and control characters, which may come from a mistyped argument or from the server.
type messages struct {
	to      io.Writer
	secrets []string
}

var (
	credentials = regexp.MustCompile(`(://)\S*@|(password=)[^&\s"]*`)
	option      = regexp.MustCompile(`\b(With[A-Z]\w+)(?:\(([^)]*)\))?`)
	flagOf      = map[string]string{
		"WithTTL": "--ttl", "WithMinHold": "--min-hold", "WithMaxHold": "--max-hold", "WithNote": "--note",
		"WithPrefix": "--prefix", "WithReplicaAcks": "--replica-acks", "WithRestartGrace": "--restart-grace",
	}
)

func (m *messages) Write(p []byte) (int, error) {
	_, err := io.WriteString(m.to, m.reword(string(p)))
	return len(p), err
}

func (m *messages) reword(text string) string {
	text = credentials.ReplaceAllString(text, "$1$2***")
	for _, secret := range m.secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "***")
		}
	}
	text = option.ReplaceAllStringFunc(text, func(call string) string {
		parts := option.FindStringSubmatch(call)
		if flag, known := flagOf[parts[1]]; known {
			return strings.TrimSpace(flag + " " + parts[2])
		}
		return call
	})
	var plain strings.Builder
	for _, r := range text {
		if r == '\n' || strconv.IsPrint(r) {
			plain.WriteRune(r)
		} else {
			plain.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return plain.String()
}

func (s *server) say(format string, args ...any) {
	message := strings.TrimPrefix(strings.TrimPrefix(fmt.Sprintf(format, args...), "remutex: "), "remutex ")
	_, _ = fmt.Fprintln(s.stderr, "remutex:", message)
}

// withoutLimits drops the library's list of what the server does not offer. That is
// the same on every run, and cron would mail it each time.
type withoutLimits struct{ slog.Handler }

func (h withoutLimits) Handle(ctx context.Context, record slog.Record) error {
	if strings.Contains(record.Message, "the server limits") {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}
