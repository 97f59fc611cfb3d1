package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
)

const (
	// reachTimeout is how long Redis has to give a first answer.
	reachTimeout = 5 * time.Second
	// failoverTimeout is a read timeout with which go-redis soon looks past a silent server.
	failoverTimeout = time.Second
)

// server is what the commands have in common.
type server struct {
	url, prefix string
	stderr      *redactor
}

func (s *server) say(format string, args ...any) {
	message := strings.TrimPrefix(strings.TrimPrefix(fmt.Sprintf(format, args...), "remutex: "), "remutex ")
	_, _ = fmt.Fprintln(s.stderr, "remutex:", message)
}

// connect does no I/O. The process's exit closes the connections.
func (s *server) connect(opts ...remutex.Option) (*remutex.Client, error) {
	rdb, err := s.dial(cmp.Or(s.url, os.Getenv("REDIS_URL"), "localhost:6379"))
	if err != nil {
		// The parser's own message may quote a part of the password.
		return nil, errors.New("the Redis URL is not valid (percent-encode any / ? # % in a password; Sentinel needs master_name)")
	}
	logger := slog.New(slog.NewTextHandler(s.stderr, nil))
	locks, err := remutex.New(rdb, append(opts, remutex.WithPrefix(s.prefix), remutex.WithLogger(logger))...)
	if err != nil {
		return nil, failed(err)
	}
	return locks, nil
}

func (s *server) dial(address string) (redis.UniversalClient, error) {
	if address = strings.TrimSpace(address); !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	u, err := url.Parse(address)
	if err != nil || u.Fragment != "" {
		return nil, errors.New("not a URL")
	}
	password, _ := u.User.Password()
	s.stderr.secrets = []string{password, u.Query().Get("password")}
	var topology string
	u.Scheme, topology, _ = strings.Cut(u.Scheme, "+")
	// The library retries by itself, and one that cannot connect should say so soon.
	switch topology {
	case "":
		options, err := redis.ParseURL(u.String())
		if err != nil {
			return nil, err
		}
		options.DialerRetries = 1
		return redis.NewClient(options), nil
	case "cluster":
		options, err := redis.ParseClusterURL(u.String())
		if err != nil {
			return nil, err
		}
		options.DialerRetries, options.ReadTimeout = 1, cmp.Or(options.ReadTimeout, failoverTimeout)
		return redis.NewClusterClient(options), nil
	case "sentinel":
		options, err := redis.ParseFailoverURL(u.String())
		if err != nil || options.MasterName == "" {
			return nil, errors.New("not a Sentinel URL")
		}
		options.DialerRetries, options.ReadTimeout = 1, cmp.Or(options.ReadTimeout, failoverTimeout)
		return redis.NewFailoverClient(options), nil
	}
	return nil, errors.New("unknown scheme")
}

// redactor keeps passwords out of messages, which may quote a mistyped argument
// or a server's echo of the login.
type redactor struct {
	to      io.Writer
	secrets []string
}

var credentials = regexp.MustCompile(`(://)\S*@|(password=)[^&\s"]*`)

func (r *redactor) Write(p []byte) (int, error) {
	text := credentials.ReplaceAllString(string(p), "$1$2***")
	for _, secret := range r.secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "***")
		}
	}
	_, err := io.WriteString(r.to, text)
	return len(p), err
}
