// Command fencing shows how a store refuses a holder that was paused past its
// lease, for a row in SQL and for a hash in Redis.
//
// The rule: a holder stamps its token on the data before it reads, and writes
// only while that stamp is still there. Checking the token at the write alone is
// not enough. The paused holder could then write between its successor's read
// and write, be accepted, and be overwritten.
package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/remutex/remutex"
)

var errStale = errors.New("a later holder has stamped the account")

type account interface {
	// read stamps fence and returns the balance, unless a greater token is there.
	read(ctx context.Context, fence int64) (int64, error)
	// write sets the balance if the stamp is still fence.
	write(ctx context.Context, fence, balance int64) error
}

// deposit is the code that a program would have. meanwhile runs between its read and its write.
func deposit(ctx context.Context, mu *remutex.Mutex, a account, amount int64, meanwhile func()) error {
	return mu.Do(ctx, func(held context.Context) error {
		fence, _ := mu.Fence(held)
		balance, err := a.read(held, fence)
		if err != nil {
			return err
		}
		meanwhile()
		// A real program passes held. One that is paused just after that was checked acts like this.
		return a.write(ctx, fence, balance+amount)
	})
}

// race has A read and pause, B lock and read, A write, and B write. It returns
// what became of A's deposit of 10 and of B's deposit of 1.
func race(ctx context.Context, lockServer string, a account) (errA, errB error) {
	process := func() (*remutex.Mutex, *redis.Client) {
		rdb := redis.NewClient(&redis.Options{Addr: lockServer})
		locks, err := remutex.New(rdb, remutex.WithTTL(time.Second), remutex.WithLogger(slog.New(slog.DiscardHandler)))
		if err != nil {
			log.Fatal(err)
		}
		return locks.Mutex("account"), rdb
	}
	muA, rdbA := process()
	muB, rdbB := process()
	defer func() { _ = rdbB.Close() }()

	aHasRead, bHasRead, resultA := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	go func() {
		resultA <- deposit(ctx, muA, a, 10, func() {
			_ = rdbA.Close() // a paused process renews nothing
			close(aHasRead)
			<-bHasRead
		})
	}()
	select {
	case <-aHasRead:
	case errA = <-resultA:
		return errA, errA
	}
	errB = deposit(ctx, muB, a, 1, func() {
		close(bHasRead)
		errA = <-resultA
	})
	return errA, errB
}

func newSQLAccount(ctx context.Context) (sqlAccount, error) {
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		return sqlAccount{}, err
	}
	db.SetMaxOpenConns(1) // each connection would have a database of its own
	_, err = db.ExecContext(ctx, schema+`; INSERT INTO accounts (id, balance) VALUES ('savings', 0)`)
	return sqlAccount{db, "savings"}, err
}

func main() {
	ctx := context.Background()
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	server.ClockTTL(true) // or no lease would ever run out
	inSQL, err := newSQLAccount(ctx)
	if err != nil {
		log.Fatal(err)
	}
	for _, a := range []account{inSQL, redisAccount{redis.NewClient(&redis.Options{Addr: server.Addr()}), "savings"}} {
		errA, errB := race(ctx, server.Addr(), a)
		fmt.Printf("%T\n  the paused holder's write is refused: %v\n  its successor's is accepted: %v\n", a, errors.Is(errA, errStale), errB == nil)
	}
}
