package store

import (
	"slices"

	"github.com/remutex/remutex/internal/server"
)

// conclude tells the knowledge of r's server what r found, and cuts r's grants
// and renewals down to what they are worth.
func (s *Store) conclude(r *request) {
	wrote := false
	for _, c := range r.calls {
		if c.cmd.Err() == nil && !s.worked.Load() {
			s.worked.Store(true)
		}
		wrote = wrote || slices.ContainsFunc(c.ops, func(op *Op) bool {
			return op.Err == nil && (op.Grant.Lease != 0 || op.probe)
		})
	}
	p := r.belief.primary
	if p == nil {
		return
	}

	var trust server.Trust
	var now Instant
	if r.plan.Replicas > 0 || r.replicated || r.class >= checks {
		now = s.Now()
	}
	s.nodes.mu.Lock()
	if r.checked {
		s.nodes.confirmLocked(r)
	}
	if wrote && r.plan.Replicas > 0 {
		trust = r.judgeLocked(now)
	}
	var startWatch, listen bool
	if r.replicated {
		startWatch, listen = s.nodes.followUpLocked(r, now)
	}
	for _, c := range r.calls {
		for _, op := range c.ops {
			if op.describe && op.Err == nil {
				p.describeLocked(op, now)
			}
			op.limitTo(trust)
		}
	}
	s.nodes.mu.Unlock()

	if startWatch {
		s.startWatch()
	}
	if listen {
		s.listenToSentinels(r)
	}
	s.recountEvictions(r)
	s.greetCluster(r)
}

func (op *Op) limitTo(t server.Trust) {
	switch {
	case op.Err != nil || op.Grant.Lease == 0:
	case op.Kind == Acquire && t.GrantErr != nil:
		op.refuse(t.GrantErr)
	case op.Kind == Renew && t.RenewalErr != nil:
		op.refuse(t.RenewalErr)
	case t.Limit != 0 && t.Limit < op.Grant.Lease:
		op.Grant.Lease, op.Grant.Short = t.Limit, true
	}
}
