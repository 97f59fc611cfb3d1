package main

import (
	"cmp"
	"errors"
	"log/slog"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
)

const (
	// reachTimeout is how long Redis has to give a first answer.
	reachTimeout = 5 * time.Second
	// With these timeouts go-redis soon looks past a node that is frozen, or cut off.
	failoverReadTimeout = time.Second
	failoverDialTimeout = 2 * time.Second
)

// server is what the commands have in common.
type server struct {
	url, prefix string
	stderr      *messages
	masterName  string // of a Sentinel URL
	verbose     bool
}

// connect does no I/O. The process's exit closes the connections.
func (s *server) connect(opts ...remutex.Option) (*remutex.Client, error) {
	rdb, err := s.dial(cmp.Or(s.url, os.Getenv("REDIS_URL"), "localhost:6379"))
	if err != nil {
		// The parser's own message may quote a part of the password.
		return nil, errors.New("the Redis URL is not valid (percent-encode any / ? # % in a password; Sentinel needs master_name)")
	}
	var log slog.Handler = slog.NewTextHandler(s.stderr, nil)
	if !s.verbose {
		log = withoutLimits{log}
	}
	locks, err := remutex.New(rdb, append(opts, remutex.WithPrefix(s.prefix), remutex.WithLogger(slog.New(log)))...)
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
	u.Scheme, topology, _ = strings.Cut(strings.Replace(u.Scheme, "valkey", "redis", 1), "+")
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
		options.DialerRetries = 1
		options.ReadTimeout, options.DialTimeout = cmp.Or(options.ReadTimeout, failoverReadTimeout), cmp.Or(options.DialTimeout, failoverDialTimeout)
		return redis.NewClusterClient(options), nil
	case "sentinel":
		options, err := redis.ParseFailoverURL(u.String())
		if err != nil || options.MasterName == "" {
			return nil, errors.New("not a Sentinel URL")
		}
		options.DialerRetries = 1
		options.ReadTimeout, options.DialTimeout = cmp.Or(options.ReadTimeout, failoverReadTimeout), cmp.Or(options.DialTimeout, failoverDialTimeout)
		s.masterName = options.MasterName
		return redis.NewFailoverClient(options), nil
	}
	return nil, errors.New("unknown scheme")
}
