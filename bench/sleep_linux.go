package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// newSleeper returns an exact sleep for one goroutine. Go's own can be a
// millisecond late on Linux, which is as much as the relay is to add.
func newSleeper() (func(time.Duration), error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	timer := os.NewFile(uintptr(fd), "timer")
	return func(d time.Duration) {
		if d > 0 && unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) == nil {
			_, _ = timer.Read(make([]byte, 8))
		}
	}, nil
}
