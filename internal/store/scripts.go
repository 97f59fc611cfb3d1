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
		Acquire:    "common server ledger guard fence queue acquire batch",
		Renew:      "common server ledger guard restore renew batch",
		Release:    "release_plain common server ledger guard fence queue restore release batch",
		Revoke:     "common server ledger guard fence queue revoke batch",
		Inspect:    "common inspect batch",
		Check:      "common server ledger check",
		surveyKind: "common survey",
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
