package store

import (
	"context"
	"iter"
	"strings"
)

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// Scan yields, once each, the hashes that may be locks under prefix and whose
// names match the glob pattern. go-redis's iterator visits every shard.
func (s *Store) Scan(ctx context.Context, prefix, pattern string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		if s.plain() && strings.Contains(s.rdb.Info(ctx, "cluster").Val(), "cluster_enabled:1") {
			yield("", permanent{errPlain}) // rather than one shard's keys
			return
		}
		seen := map[string]struct{}{}
		keys := s.rdb.ScanType(ctx, 0, globEscaper.Replace(prefix)+pattern, 1000, "hash").Iterator()
		for key := range keys.Vals(ctx) {
			if _, twice := seen[key]; twice || IsLedger(key) {
				continue
			}
			seen[key] = struct{}{}
			if !yield(key, nil) {
				return
			}
		}
		if err := keys.Err(); err != nil {
			yield("", s.classify(err))
		}
	}
}
