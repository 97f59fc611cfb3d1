package main

import (
	"bytes"
	"net"
	"time"
)

// chunk is bytes on their way; nil data closes the connection.
type chunk struct {
	to   net.Conn
	data []byte
	due  time.Time
}

// startRelay forwards loopback connections to addr, and delays each direction
// by oneWay without limiting its throughput.
func startRelay(addr string, oneWay time.Duration) (listening string, stop func(), err error) {
	sleep, err := newSleeper()
	if err != nil {
		return "", nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	// All chunks wait equally long, so one queue keeps them in order of their times.
	line, stopped := make(chan chunk, 1<<14), make(chan struct{})
	go func() {
		for {
			select {
			case <-stopped:
				return
			case c := <-line:
				if sleep(time.Until(c.due)); c.data == nil {
					_ = c.to.Close()
				} else {
					_, _ = c.to.Write(c.data) // a broken connection also ends its reader
				}
			}
		}
	}()
	forward := func(from, to net.Conn) {
		for buf := make([]byte, 32<<10); ; {
			n, err := from.Read(buf)
			if err != nil {
				line <- chunk{to: to}
				return
			}
			line <- chunk{to, bytes.Clone(buf[:n]), time.Now().Add(oneWay)}
		}
	}
	go func() {
		for {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			if back, err := net.Dial("tcp", addr); err != nil {
				_ = front.Close()
			} else {
				go forward(front, back)
				go forward(back, front)
			}
		}
	}()
	return listener.Addr().String(), func() { _ = listener.Close(); close(stopped) }, nil
}
