package main

import "os"

// role is the same for every process: Windows needs no keeper, since a job object
// kills the family when the wrapper dies.
type role struct{}

func takeRole() (role, []string) { return role{}, os.Args[1:] }

func (role) run(j *job) error { return j.run(catchSignals()) }

func (role) exit(e exit) { os.Exit(e.status) }
