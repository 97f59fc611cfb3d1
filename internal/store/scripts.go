package store

import (
	"io/fs"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Scripts has a Lua script for each Kind.
type Scripts [kinds]struct{ Source, SHA string }

// LoadScripts joins the files under lua/ into scripts, each file after those
// that it calls. It panics if one is missing.
func LoadScripts(files fs.FS) *Scripts {
	var scripts Scripts
	for kind, names := range [kinds]string{
		Acquire: "server ledger queue acquire batch",
		Renew:   "server ledger restore renew batch",
		Release: "release_plain server ledger queue restore release batch",
		Revoke:  "server ledger queue revoke batch",
		Inspect: "server ledger queue inspect batch",
	} {
		var joined []byte
		for name := range strings.FieldsSeq(names) {
			source, err := fs.ReadFile(files, "lua/"+name+".lua")
			if err != nil {
				panic(err)
			}
			joined = append(joined, source...)
		}
		scripts[kind].Source, scripts[kind].SHA = string(joined), redis.NewScript(string(joined)).Hash()
	}
	return &scripts
}
