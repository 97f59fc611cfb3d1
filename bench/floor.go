package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"
)

// A floor is the least that a free lock can cost with remutex's guarantees and stored format. It is no
// lock: it has no line, no re-entry, no renewal and no timeouts, and it judges nothing that it reads.
// There are several ways to send its calls, and the fastest on each row counts.
var floors = []contestant{
	{"floor, calls that cannot be cancelled", connectFloor(0)},
	{"floor, 1 sender", connectFloor(1)},
	{"floor, 2 senders", connectFloor(2)},
	{"floor, 4 senders", connectFloor(4)},
}

//go:embed floor.lua
var floorSource string

var floorScript = redis.NewScript(floorSource)

type floor struct {
	target
	rdb redis.UniversalClient
}

// floorOp is a lock or an unlock.
type floorOp struct {
	name, owner string
	unlocks     bool
	done        chan error
}

// connectFloor has so many goroutines send what has queued up. With none, each caller sends its own.
func connectFloor(senders int) func(target) (client, error) {
	return func(t target) (client, error) {
		f, queue := floor{t, t.dial()}, make(chan *floorOp, t.conns)
		if err := floorScript.Load(context.Background(), f.rdb).Err(); err != nil {
			return client{}, errors.Join(err, f.rdb.Close())
		}
		var wg sync.WaitGroup
		for range senders {
			wg.Go(func() { f.serve(queue) })
		}
		do := func(op *floorOp) error {
			if senders == 0 {
				return f.send([]*floorOp{op})
			}
			queue <- op
			return <-op.done
		}
		return client{close: func() { close(queue); wg.Wait(); _ = f.rdb.Close() }, with: func(name string, inside func()) error {
			op := &floorOp{name: name, owner: "host:1234:ABCDEFGHIJKLMNOP:1", done: make(chan error, 1)}
			if err := do(op); err != nil {
				return err
			}
			inside()
			op.unlocks = true
			return do(op)
		}}, nil
	}
}

func (f floor) serve(queue chan *floorOp) {
	for first := range queue {
		ops := []*floorOp{first}
		for more := true; more && len(ops) < 100; {
			select {
			case op := <-queue:
				ops = append(ops, op)
			default:
				more = false
			}
		}
		err := f.send(ops)
		for _, op := range ops {
			op.done <- err
		}
		if len(ops) > 1 {
			runtime.Gosched() // those just answered fill the next request
		}
	}
}

// send makes one call for all of ops. A Cluster needs one for each, and is then spared the check of the server.
func (f floor) send(ops []*floorOp) error {
	ctx, pipe := context.Background(), f.rdb.Pipeline()
	if f.cluster {
		for i, op := range ops {
			tag := "{" + strconv.Itoa(len(op.name)) + op.name[len(op.name)-3:] + "}"
			f.queueCall(ctx, pipe, tag, ops[i:i+1])
		}
	} else {
		f.queueCall(ctx, pipe, "", ops)
	}
	_, err := pipe.Exec(ctx)
	if err != nil {
		return fmt.Errorf("the floor's script: %w", err)
	}
	return nil
}

func (f floor) queueCall(ctx context.Context, pipe redis.Pipeliner, tag string, ops []*floorOp) {
	args := make([]any, 4+2*len(ops), 7+2*len(ops))
	args[0], args[1], args[2], args[3] = "evalsha", floorScript.Hash(), 1+len(ops), tag+"ledger"
	locks, unlocks := 0, 0
	for _, op := range ops {
		at := locks
		if op.unlocks {
			unlocks++
			at = len(ops) - unlocks
		} else {
			locks++
		}
		args[4+at], args[4+len(ops)+at] = tag+op.name, op.owner
	}
	pipe.Do(ctx, append(args, locks, !f.cluster, f.evicts)...)
}
