package store

import (
	"io/fs"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Scripts has a Lua script for each Kind.
type Scripts [kinds]Script

// Script is Lua source, and the name that Redis gives it.
type Script struct {
	Source, SHA string
	shaArg      any // SHA as go-redis takes it, which spares each call an allocation
}

// scriptFiles has the files under lua/ that make up each script, each after those whose names it uses.
var scriptFiles = [kinds]string{
	Acquire:      onLedger + "lib/fence acquire_free lib/guard lib/batch lib/queue lib/contend acquire",
	Renew:        onLocks + "lib/restore renew reenter hold",
	Release:      "release_plain " + onLine + "lib/restore renew reenter release unlock",
	Ticket:       onLine + "lib/contend lib/heard lib/restore renew reenter release lib/group lib/members borrow resume ticket",
	Shared:       "share_plain " + onSeats + "lib/contend lib/restore share shared",
	SharedTicket: onSeats + "lib/contend lib/restore share lib/group lib/seat_members borrow shared_ticket",
	Revoke:       onSeats + "lib/group revoke",
	Inspect:      "lib/base lib/clock lib/batch lib/group lib/seat inspect",
	Check:        "lib/base lib/clock lib/server lib/ledger check",
	surveyKind:   "lib/base lib/clock survey",
	scanKind:     "lib/base scan",
	explainKind:  "lib/explain",
}

const (
	onLedger = "lib/base lib/clock lib/server lib/ledger lib/sweep "
	onLocks  = onLedger + "lib/guard lib/batch "
	onLine   = onLocks + "lib/fence lib/queue "
	onSeats  = onLine + "lib/heard lib/seat lib/seats lib/admit "
)

// LoadScripts joins the files into scripts. It panics if one is missing.
func LoadScripts(files fs.FS) *Scripts {
	var scripts Scripts
	fragments := map[string]string{} // most are part of several scripts
	for kind, names := range scriptFiles {
		var parts []string
		for name := range strings.FieldsSeq(names) {
			if fragments[name] == "" {
				source, err := fs.ReadFile(files, "lua/"+name+".lua")
				if err != nil {
					panic(err)
				}
				fragments[name] = string(source)
			}
			parts = append(parts, fragments[name])
		}
		source := strings.Join(parts, "")
		sha := redis.NewScript(source).Hash()
		scripts[kind] = Script{source, sha, sha}
	}
	return &scripts
}

// explained returns the source of a script that names the command that it is refused.
func (s *Scripts) explained(kind Kind) string { return s[explainKind].Source + s[kind].Source }
