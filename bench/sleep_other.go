//go:build !linux

package main

import "time"

func newSleeper() (func(time.Duration), error) { return time.Sleep, nil }
