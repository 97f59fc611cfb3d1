package remutex

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/remutex/remutex/internal/store"
)

// listPage is how many locks List asks about at a time.
const listPage = 1000

// LockInfo describes a held lock at one moment.
type LockInfo struct {
	// Name is the lock's, without the prefix.
	Name string
	Kind LockKind
	// Owner is the id of the hold, which no other hold has. For readers and a
	// semaphore it stands for all [LockInfo.Holders], until the lock is next free.
	Owner string
	// Host and PID name the holder's process. They are zero for readers and a semaphore.
	Host string
	PID  int
	// Since is when the lock was last granted, by the server's clock.
	Since time.Time
	// Count is how deeply it is held; 0 while only [WithMinHold] or [Hold.Detach] keeps it.
	// For readers it is the number of their leases, and for a semaphore that of permits taken.
	Count int
	Fence int64
	// LeaseLeft is how long it lasts without another renewal.
	LeaseLeft time.Duration
	// Waiters is how many places its line has, counted up to 1,000. The writers
	// of a process have one between them.
	Waiters int
	Revoked bool
	// Note is the holder's, from [WithNote].
	Note string
	// Detached says that it waits for [Mutex.Resume].
	Detached bool
	// Capacity is a semaphore's, according to its latest holder.
	Capacity int64

	holders *[]HolderInfo // a pointer, so that a LockInfo can be compared
}

// Holders returns up to 1,000 of the lock's readers or permits.
func (l LockInfo) Holders() []HolderInfo {
	if l.holders == nil {
		return nil
	}
	return slices.Clone(*l.holders)
}

// HolderInfo describes one lease on a lock that is shared. That is one [Semaphore.Acquire],
// or the readers that came from one process at about the same time. See [LockInfo] for the fields.
type HolderInfo struct {
	Owner string
	Host  string
	PID   int
	// Permits is 0 for a reader.
	Permits   int64
	Fence     int64
	LeaseLeft time.Duration
	// Released says that only [WithMinHold] keeps the permits taken.
	Released bool
	Revoked  bool
	Note     string
}

// Inspect describes the lock called name under the Client's prefix. It returns
// [ErrNotHeld] if the lock is free, and [ErrInvalid] if its key holds anything
// but a remutex lock.
func (c *Client) Inspect(ctx context.Context, name string) (LockInfo, error) {
	op, err := c.ask(ctx, c.Mutex(name), store.Inspect, "")
	if err != nil {
		return LockInfo{}, err
	}
	return c.lockInfo(op), nil
}

// List yields the held locks under the Client's prefix, in no order and from
// every shard. pattern is a Redis glob for their names; "" means all. A lock
// that is taken or released meanwhile may be left out. An error ends the list.
func (c *Client) List(ctx context.Context, pattern string) iter.Seq2[LockInfo, error] {
	if pattern == "" {
		pattern = "*"
	}
	return func(yield func(LockInfo, error) bool) {
		var page []store.Op
		flush := func() bool {
			err := c.submitAll(ctx, page)
			for i := 0; err == nil && i < len(page); i++ {
				switch op := &page[i]; {
				case op.Err == nil:
					if !yield(c.lockInfo(op), nil) {
						return false
					}
				case !errors.Is(op.Err, store.ErrNotOwner) && !errors.Is(op.Err, store.ErrForeign):
					err = publicError(op.Err)
				}
			}
			if page = page[:0]; err != nil {
				yield(LockInfo{}, fmt.Errorf("remutex: listing locks: %w", err))
			}
			return err == nil
		}
		for key, err := range c.store.Scan(ctx, c.cfg.prefix, pattern) {
			if err != nil {
				yield(LockInfo{}, fmt.Errorf("remutex: listing locks: %w", publicError(err)))
				return
			}
			if page = append(page, c.adminOp(store.Inspect, key, "")); len(page) == listPage && !flush() {
				return
			}
		}
		flush()
	}
}

// Revoke takes a lock away from the hold that lock describes, as returned by
// [Client.Inspect] or [Client.List]. It returns [ErrNotHeld] if that hold has
// ended, whoever has the lock now. For readers and a semaphore it revokes all that hold it
// at that moment. To revoke one, give only the Name and that holder's Owner.
//
// A holder that can reach Redis gets [ErrLost] within a second, and so do its borrowers.
// The lock is free when they have unlocked, or a tenth of the TTL later. If one does not
// answer, the lock lasts until its lease has run out. A detached lock is free at once.
// Revoke waits for none of that.
func (c *Client) Revoke(ctx context.Context, lock LockInfo) error {
	if lock.Owner == "" {
		return invalid("Revoke needs the Owner of the hold to revoke")
	}
	if _, err := c.ask(ctx, c.Mutex(lock.Name), store.Revoke, lock.Owner); err != nil {
		return err
	}
	owners := map[string]bool{lock.Owner: true}
	if store.IsSharedOwner(lock.Owner) {
		for _, holder := range lock.Holders() {
			owners[holder.Owner] = true
		}
	}
	c.watchdog.revoke(owners)
	return nil
}

// ask runs one operation on m's lock.
func (c *Client) ask(ctx context.Context, m *Mutex, kind store.Kind, owner string) (*store.Op, error) {
	name := m.name()
	if m.err != nil {
		return nil, m.err
	}
	ops := []store.Op{c.adminOp(kind, m.key, owner)}
	op := &ops[0]
	op.Prefix = m.cfg.prefix
	switch err := c.submitAll(ctx, ops); {
	case err != nil:
		return nil, lockError(name, err)
	case errors.Is(op.Err, store.ErrNotOwner):
		return nil, lockError(name, ErrNotHeld)
	case op.Err != nil:
		return nil, lockError(name, publicError(op.Err))
	}
	return op, nil
}

func (c *Client) adminOp(kind store.Kind, key, owner string) store.Op {
	return store.Op{Kind: kind, Prefix: c.cfg.prefix, Key: key, Owner: owner, Acks: c.cfg.acks, Grace: c.cfg.grace}
}

type answers chan store.Op

func (a answers) Receive(op *store.Op) { a <- *op }

// submitAll replaces ops with their answers, in any order.
func (c *Client) submitAll(ctx context.Context, ops []store.Op) error {
	if c.isClosed() {
		return ErrClosed
	}
	answered := make(answers, len(ops))
	for _, op := range ops {
		op.Done = answered
		c.store.Submit(op)
	}
	for i := range ops {
		select {
		case ops[i] = <-answered:
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", errNoAnswer, ctx.Err())
		case <-c.closed:
			return ErrClosed
		}
	}
	return nil
}

func (c *Client) lockInfo(op *store.Op) LockInfo {
	h := op.Holder
	info := LockInfo{
		Name: c.cfg.nameOf(op.Key), Owner: h.Owner, Since: h.Since, Count: h.Count,
		Fence: h.Fence, LeaseLeft: h.Left, Waiters: h.Waiters, Revoked: h.Revoked, Note: h.Note,
		Kind: kindOfSeat(h.Kind), Detached: h.Detached, Capacity: h.Capacity,
	}
	info.Host, info.PID = store.Origin(h.Owner)
	if len(h.Seats) > 0 {
		info.holders = new([]HolderInfo)
	}
	for _, seat := range h.Seats {
		holder := HolderInfo{Owner: seat.Owner, Fence: seat.Fence, LeaseLeft: seat.Left, Released: seat.Kept, Revoked: seat.Revoked, Note: seat.Note}
		if holder.Host, holder.PID = store.Origin(seat.Owner); info.Kind == KindSemaphore {
			holder.Permits = seat.Weight
		}
		*info.holders = append(*info.holders, holder)
	}
	return info
}
