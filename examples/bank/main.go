// Command bank has several processes move money between accounts under one
// lock, kills one while it holds the lock, cancels a wait, and checks the total.
//
// It uses the server at REDIS_URL, or an embedded one.
package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/remutex/remutex"
)

const (
	tellers = 4
	ttl     = 2 * time.Second
)

var (
	noLock = flag.Bool("no-lock", false, "do without the lock, to see updates get lost")
	role   = flag.String("role", "", "what a child process does: teller or stuck")
	prefix = flag.String("prefix", "bank:"+rand.Text()[:8]+":", "what this run's keys start with")
)

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "bank:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	url := os.Getenv("REDIS_URL")
	if url == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return err
		}
		defer embedded.Close()
		embedded.ClockTTL(true) // or no lease would ever run out
		url = "redis://" + embedded.Addr()
		fmt.Println("REDIS_URL is not set: using an embedded server")
	}
	options, err := redis.ParseURL(url)
	if err != nil {
		return errors.New("REDIS_URL must look like redis://localhost:6379")
	}
	rdb := redis.NewClient(options)
	defer func() { _ = rdb.Close() }()
	locks, err := remutex.New(rdb, remutex.WithTTL(ttl), remutex.WithPrefix(*prefix))
	if err != nil {
		return err
	}
	mu := locks.Mutex("books")
	b := bank{rdb: rdb, key: *prefix + "accounts", mu: mu}
	if *noLock {
		b.mu = unlocked{}
	}

	switch *role {
	case "teller":
		return b.serveCustomers(ctx)
	case "stuck":
		mu.Lock()
		fmt.Println("locked")
		time.Sleep(time.Minute) // it is killed long before
		return nil
	}
	defer func() {
		_ = locks.Close() // what it leaves expires
		rdb.Del(ctx, b.key, *prefix+"remutex-ledger:0")
	}()
	return direct(ctx, b, mu, func(role string) *exec.Cmd {
		child := exec.Command(os.Args[0], "-role", role, "-prefix", *prefix, fmt.Sprint("-no-lock=", *noLock))
		child.Env, child.Stderr = append(os.Environ(), "REDIS_URL="+url), os.Stderr
		return child
	})
}

// direct is the parent process.
func direct(ctx context.Context, b bank, mu *remutex.Mutex, child func(role string) *exec.Cmd) error {
	if err := b.open(ctx); err != nil {
		return err
	}
	fmt.Printf("%d accounts hold %d in all\n", accounts, accounts*openingBalance)
	fmt.Printf("%d processes make %d transfers each, through nested calls\n", tellers, transfers)
	done := make(chan error)
	for range tellers {
		go func() { done <- child("teller").Run() }()
	}
	var err error
	if !*noLock {
		err = killAHolder(ctx, mu, child("stuck"))
	}
	for range tellers {
		err = errors.Join(err, <-done)
	}
	if err != nil {
		return err
	}

	total, made, err := b.audit(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("the books show %d transfers and %d in all\n", made, total)
	if total != accounts*openingBalance || made != tellers*transfers {
		return fmt.Errorf("updates were lost: the books should show %d transfers and %d", tellers*transfers, accounts*openingBalance)
	}
	fmt.Println("nothing was lost")
	return nil
}

func killAHolder(ctx context.Context, mu *remutex.Mutex, stuck *exec.Cmd) error {
	output, err := stuck.StdoutPipe()
	if err := errors.Join(err, stuck.Start()); err != nil {
		return err
	}
	defer func() { _, _ = stuck.Process.Kill(), stuck.Wait() }()
	if !bufio.NewScanner(output).Scan() {
		return errors.New("the process that was to hang did not get the lock")
	}
	fmt.Printf("process %d takes the lock and hangs\n", stuck.Process.Pid)

	impatient, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	if err = mu.Do(impatient, func(context.Context) error { return nil }); !errors.Is(err, context.DeadlineExceeded) {
		return errors.Join(errors.New("a wait for the hung process did not run out"), err)
	}
	fmt.Printf("a wait of 300ms gives up: %v\n", err)

	if err := stuck.Process.Kill(); err != nil {
		return err
	}
	killed := time.Now()
	return mu.Do(ctx, func(context.Context) error {
		fmt.Printf("process %d is killed, and %.1fs later its lock is in use again\n", stuck.Process.Pid, time.Since(killed).Seconds())
		return nil
	})
}
