package main

import "testing"

// This takes a moment, and so tells of a change to the library long before -prove does.
func TestEachProofFindsItsSource(t *testing.T) {
	if _, err := editedSources(); err != nil {
		t.Fatal(err)
	}
}
