// Package remutex is a reentrant, context-aware distributed mutex on Redis.
//
// A [Mutex] has the methods of [sync.Mutex] and excludes every goroutine, in
// any process, that uses the same name on the same Redis. Its holder may lock it
// again, and [Mutex.LockContext] and [Mutex.Do] wait only as long as a context
// allows. [RWMutex] and [Semaphore] are the counterparts of [sync.RWMutex] and of
// golang.org/x/sync/semaphore, and [DoAll] takes several locks at once.
//
// A lock is a lease that is renewed for as long as it is held, so a crashed
// holder's lock becomes free by itself. A holder that cannot renew finds out
// before anybody else gets in: see [Mutex.Context] and [ErrLost]. A process
// that is paused can find out only when it runs again, too late; use
// [Mutex.Fence] for writes that must not come from such a process. The
// clocks of client and server need not agree, but must run at about the same
// rate, and the server's must not jump forward.
package remutex
