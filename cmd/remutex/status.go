package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/remutex/remutex"
)

func statusCommand(s *server) *cobra.Command {
	var lease leaseFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show whether each primary grants locks, and what protects them",
		Long: `Show whether each primary grants locks, and what protects them.

The answer depends on --ttl, --replica-acks and --restart-grace, so give the same
as to run. The status is 69 if a primary does not answer.`,
		Example: "  remutex status\n  remutex status --json | jq .failover.active",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			locks, err := s.connect(lease.options()...)
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), reachTimeout)
			defer cancel()
			primaries, askErr := locks.Status(ctx)
			var page bytes.Buffer
			for i, primary := range primaries {
				if asJSON {
					appendJSON(&page, s.describe(primary))
					continue
				}
				if i > 0 {
					page.WriteByte('\n')
				}
				appendTable(&page, s.describe(primary).rows())
			}
			if err := printPage(&page); err != nil || askErr == nil {
				return err
			}
			return failed(askErr)
		},
	}
	lease.addTo(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object on a line for each primary")
	return cmd
}

// primaryStatus is a [remutex.ServerStatus] in the command's terms.
type primaryStatus struct {
	Addr  string `json:"addr"`
	Error string `json:"error,omitempty"`
	*primaryFacts
}

type primaryFacts struct {
	UptimeMS      milliseconds `json:"uptime_ms"`
	Replicas      int          `json:"replicas"`
	Lagging       bool         `json:"lagging"`
	Sentinels     int          `json:"sentinels"`
	Restart       protection   `json:"restart"`
	Failover      protection   `json:"failover"`
	Partition     protection   `json:"partition"`
	Eviction      protection   `json:"eviction"`
	Missing       []string     `json:"missing"`
	ClosedForMS   milliseconds `json:"closed_for_ms"`
	ClosedBecause string       `json:"closed_because"`
}

type protection struct {
	Active bool   `json:"active"`
	Detail string `json:"detail"`
}

func (p protection) String() string {
	if p.Active {
		return "protected: " + p.Detail
	}
	return "NOT PROTECTED: " + p.Detail
}

// nameOf avoids the address under Sentinel, where go-redis gives only "FailoverClient".
func (s *server) nameOf(p remutex.ServerStatus) string {
	return cmp.Or(s.masterName, p.Addr, "the server")
}

func (s *server) describe(p remutex.ServerStatus) primaryStatus {
	reword := s.stderr.reword
	if p.Err != nil {
		return primaryStatus{Addr: s.nameOf(p), Error: reword(p.Err.Error())}
	}
	against := func(p remutex.Protection) protection { return protection{p.Active, reword(p.Detail)} }
	missing := []string{}
	for _, gap := range p.Missing {
		missing = append(missing, reword(gap))
	}
	return primaryStatus{Addr: s.nameOf(p), primaryFacts: &primaryFacts{
		UptimeMS: inMilliseconds(p.Uptime), Replicas: p.Replicas, Lagging: p.Lagging, Sentinels: p.Sentinels,
		Restart: against(p.Restart), Failover: against(p.Failover), Partition: against(p.Partition), Eviction: against(p.Eviction),
		Missing: missing, ClosedForMS: inMilliseconds(p.ClosedFor), ClosedBecause: reword(p.ClosedBecause),
	}}
}

func (p primaryStatus) rows() [][]string {
	rows := [][]string{{"SERVER", printable(p.Addr)}}
	if p.Error != "" {
		return append(rows, []string{"STATE", "no answer: " + p.Error})
	}
	state, uptime, replicas := "open", "-", fmt.Sprint(p.Replicas)
	if p.ClosedForMS > 0 {
		state = fmt.Sprintf("closed for %v: %s", p.ClosedForMS, p.ClosedBecause)
	}
	if p.UptimeMS > 0 {
		uptime = p.UptimeMS.String()
	}
	if p.Lagging {
		replicas += ", not all keeping up"
	}
	rows = append(rows, [][]string{
		{"STATE", state}, {"UPTIME", uptime}, {"REPLICAS", replicas}, {"SENTINELS", fmt.Sprint(p.Sentinels)},
		{"RESTART", p.Restart.String()}, {"FAILOVER", p.Failover.String()}, {"PARTITION", p.Partition.String()}, {"EVICTION", p.Eviction.String()},
	}...)
	for _, gap := range p.Missing {
		rows = append(rows, []string{"MISSING", gap})
	}
	return rows
}

// sayIfClosed explains why nobody gets a lock that looks free.
func (s *server) sayIfClosed(ctx context.Context, locks *remutex.Client) {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	primaries, _ := locks.Status(ctx) // the caller has its own answer, or its own error
	for _, p := range primaries {
		if p.ClosedFor > 0 {
			s.say("%s is closed, and grants no lock for another %v: %s", printable(s.nameOf(p)), round(p.ClosedFor), p.ClosedBecause)
		}
	}
}
