package main

import (
	"context"
	"errors"
	"testing"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/internal/redistest"
)

// eachAccount runs test on a real Redis, whose Lua is the one that rounds.
func eachAccount(t *testing.T, test func(t *testing.T, lockServer string, a account)) {
	for _, name := range []string{"SQL", "Redis"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := redistest.Run(t, redistest.Start)
			var a account = redisAccount{server.Admin, "savings"}
			if name == "SQL" {
				var err error
				if a, err = newSQLAccount(t.Context()); err != nil {
					t.Fatal(err)
				}
			}
			test(t, server.Addr, a)
		})
	}
}

func TestAPausedHolderIsRefused(t *testing.T) {
	eachAccount(t, func(t *testing.T, lockServer string, a account) {
		errA, errB := race(t.Context(), lockServer, a)
		balance, err := a.read(t.Context(), 1<<53)
		if !errors.Is(errA, errStale) || !errors.Is(errA, remutex.ErrLost) || errB != nil || err != nil || balance != 1 {
			t.Fatalf("A: %v; B: %v; the balance is %d: %v", errA, errB, balance, err)
		}
	})
}

func TestTokensThatDifferInTheLastDigit(t *testing.T) {
	eachAccount(t, func(t *testing.T, _ string, a account) {
		const earlier, later = 1_798_881_506_189_475, 1_798_881_506_189_476
		ctx := t.Context()
		_, first := a.read(ctx, earlier)
		_, second := a.read(ctx, later)
		if err := errors.Join(first, second, a.write(ctx, later, 1)); err != nil {
			t.Fatal(err)
		}
		if _, err := a.read(ctx, earlier); !errors.Is(err, errStale) || !errors.Is(a.write(ctx, earlier, 2), errStale) {
			t.Fatal("the earlier token was accepted")
		}
	})
}

// unstamped checks tokens only when it is written to.
type unstamped struct {
	balance, fence int64
	accepted       int
}

func (u *unstamped) read(context.Context, int64) (int64, error) { return u.balance, nil }

func (u *unstamped) write(_ context.Context, fence, balance int64) error {
	if fence < u.fence {
		return errStale
	}
	u.balance, u.fence = balance, fence
	u.accepted++
	return nil
}

func TestWithoutTheStampAnUpdateIsLost(t *testing.T) {
	u := &unstamped{}
	_, _ = race(t.Context(), redistest.Run(t, redistest.Start).Addr, u)
	if u.accepted != 2 || u.balance != 1 {
		t.Fatalf("%d deposits were accepted, and the balance is %d", u.accepted, u.balance)
	}
}
