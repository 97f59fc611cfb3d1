package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/remutex/remutex"
)

// pageSize is how many rows ls sorts and aligns before it prints them.
const pageSize = 1000

func lsCommand(s *server) *cobra.Command {
	var out lockPrinter
	cmd := &cobra.Command{
		Use:     "ls [PATTERN]",
		Short:   "List the held locks whose names match a Redis glob",
		Example: "  remutex ls\n  remutex ls --json 'order:*' | jq -r .host",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			locks, err := s.connect()
			if err != nil {
				return err
			}
			var page []remutex.LockInfo
			flush := func() error {
				slices.SortFunc(page, func(a, b remutex.LockInfo) int { return strings.Compare(a.Name, b.Name) })
				defer func() { page = page[:0] }()
				return out.print(page)
			}
			for lock, err := range locks.List(cmd.Context(), strings.Join(args, "")) {
				if err != nil {
					return failed(err)
				}
				if page = append(page, lock); len(page) == pageSize {
					if err := flush(); err != nil {
						return err
					}
				}
			}
			defer s.sayIfClosed(cmd.Context(), locks)
			return flush()
		},
	}
	cmd.Flags().BoolVar(&out.json, "json", false, "print one JSON object on a line for each lock")
	return cmd
}

func showCommand(s *server) *cobra.Command {
	out := lockPrinter{owners: true}
	cmd := &cobra.Command{
		Use:     "show NAME",
		Short:   "Show who holds a lock; the status is 1 if nobody does",
		Example: "  remutex show nightly",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			locks, err := s.connect()
			if err != nil {
				return err
			}
			lock, err := inspect(cmd.Context(), locks, args[0])
			if err == nil || errors.Is(err, remutex.ErrNotHeld) {
				defer s.sayIfClosed(cmd.Context(), locks)
			}
			if err != nil {
				return failed(err)
			}
			return out.print([]remutex.LockInfo{lock})
		},
	}
	cmd.Flags().BoolVar(&out.json, "json", false, "print a JSON object")
	return cmd
}

func revokeCommand(s *server) *cobra.Command {
	var owner string
	cmd := &cobra.Command{
		Use:   "revoke NAME",
		Short: "Take a lock away from its holder, and wait until that hold has ended",
		Long: `Take a lock away from its holder, and wait until that hold has ended.

The holder finds out within a second. The next waiter enters when it has unlocked,
or a tenth of its TTL later. If it does not answer, its lease must run out. The
status is 1 if there was no such hold.`,
		Example: "  remutex revoke nightly\n  remutex revoke --owner web-3:4711:K7QW2MZP4XN6RTBA:1f nightly",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			locks, err := s.connect()
			if err != nil {
				return err
			}
			lock, err := inspect(cmd.Context(), locks, args[0])
			if err != nil {
				return failed(err)
			}
			holder, left := holderOf(lock), lock.LeaseLeft
			for _, h := range lock.Holders() {
				if h.Owner == owner {
					holder, left = process(h.Host, h.PID), h.LeaseLeft
				}
			}
			lock.Owner = cmp.Or(owner, lock.Owner)
			switch err := locks.Revoke(cmd.Context(), lock); {
			case errors.Is(err, remutex.ErrNotHeld) && owner != "":
				return exit{status: 1, err: fmt.Errorf("that hold has ended: the lock is now held by %s", holderOf(lock))}
			case err != nil:
				return failed(err)
			}
			s.say("revoked %s from %s; waiting up to %v for the hold to end", printable(lock.Name), holder, round(left))
			return awaitEnd(cmd.Context(), locks, lock)
		},
	}
	cmd.Flags().StringVar(&owner, "owner", "", "revoke only the hold, reader or permit with this owner `id`, as printed by show")
	return cmd
}

func inspect(ctx context.Context, locks *remutex.Client, name string) (remutex.LockInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	return locks.Inspect(ctx, name)
}

func awaitEnd(ctx context.Context, locks *remutex.Client, lock remutex.LockInfo) error {
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		// Revoking again tells whether the hold lasts, and outlives a failover that forgot it.
		switch err := locks.Revoke(ctx, lock); {
		case errors.Is(err, remutex.ErrNotHeld):
			return nil
		case err != nil:
			return failed(err)
		}
		time.Sleep(pause)
	}
}
