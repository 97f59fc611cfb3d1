package main

import (
	"context"
	"errors"
	"net/url"
	"os"
	"time"

	"github.com/remutex/remutex"
)

// This file lets a run enter the holds of the runs around it.

const (
	// ticketEnv is a ticket for the holds of all enclosing runs.
	ticketEnv = "REMUTEX_TICKET"
	// ttlsEnv has their TTLs by key, as a URL query. A lock outlives a crash by its
	// longest lease, so a nested run with the default TTL would undo a short --ttl.
	ttlsEnv = "REMUTEX_TTLS"
)

// enclosingHolds returns a context that lends them.
func (j *job) enclosingHolds() context.Context {
	return j.locks.Import(context.Background(), os.Getenv(ticketEnv))
}

func enclosingTTLs() url.Values {
	ttls, _ := url.ParseQuery(os.Getenv(ttlsEnv)) // what it cannot read is not inherited
	return ttls
}

// enclosingTTL returns that of an enclosing run of the same lock, or else the job's own.
func (j *job) enclosingTTL() time.Duration {
	if ttl, err := time.ParseDuration(enclosingTTLs().Get(j.prefix + j.name)); err == nil {
		return ttl
	}
	return j.ttl
}

// lend puts hold, and the holds that ctx lends, into the command's environment.
func (j *job) lend(ctx context.Context, hold *remutex.Hold) error {
	ticket, err := j.locks.Export(hold.Share(ctx))
	if err != nil {
		return err
	}
	ttls := enclosingTTLs()
	ttls.Set(j.prefix+j.name, j.ttl.String())
	return errors.Join(os.Setenv(ticketEnv, ticket), os.Setenv(ttlsEnv, ttls.Encode()))
}
