// Package faulttest has only tests: one for each event in docs/failures.md, on
// real servers and through the public API, at the default settings unless a
// shorter TTL shows the same. Those that take long need the flag -slow.
package faulttest
