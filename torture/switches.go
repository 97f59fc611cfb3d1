package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

// This file builds a worker in which the environment can turn off any proof's
// protection. A build for each proof would take longer than all of them take to run.

// withoutEnv has the name of the protection.
const withoutEnv = "REMUTEX_TORTURE_WITHOUT"

// How edited Go and Lua get that name. A script has no environment, so it is filled in on loading.
const (
	withoutInGo  = `environment.Getenv("` + withoutEnv + `")`
	withoutInLua = `"` + withoutEnv + `"`
)

var fillInScripts = proof{
	file: "internal/store/scripts.go", from: "fragments[name] = string(source)",
	to: `source = []byte(strings.ReplaceAll(string(source), ` + withoutInLua + `, ` + withoutInGo + `)); FROM`,
}

var packageClause = regexp.MustCompile(`(?m)^package \w+$`)

// editedSources returns the new text of each file that a proof edits.
func editedSources() (map[string]string, error) {
	sources := map[string]string{}
	for _, p := range append([]proof{fillInScripts}, proofs...) {
		if p.file == "" {
			continue
		}
		source, known := sources[p.file]
		if !known {
			original, err := os.ReadFile(filepath.Join("..", p.file))
			if err != nil {
				return nil, err
			}
			source = string(original)
		}
		if strings.Count(source, p.from) != 1 {
			return nil, fmt.Errorf("%s does not have %q exactly once", p.file, p.from)
		}
		without := withoutInLua
		if filepath.Ext(p.file) == ".go" {
			if without = withoutInGo; !known {
				source = packageClause.ReplaceAllString(source, `$0; import environment "os"`)
			}
		}
		to := strings.NewReplacer("FROM", p.from, "OFF", fmt.Sprintf("(%s == %q)", without, p.protection)).Replace(p.to)
		sources[p.file] = strings.Replace(source, p.from, to, 1)
	}
	return sources, nil
}

// buildWithSwitches compiles this program into dir against the edited library, which stays as it is on disk.
func buildWithSwitches(dir string) (binary string, err error) {
	sources, err := editedSources()
	if err != nil {
		return "", err
	}
	replaced := map[string]string{}
	for file, source := range sources {
		original, err := filepath.Abs(filepath.Join("..", file))
		replaced[original] = filepath.Join(dir, strings.ReplaceAll(file, "/", "-"))
		if err := errors.Join(err, os.WriteFile(replaced[original], []byte(source), 0o600)); err != nil {
			return "", err
		}
	}
	binary, overlay := filepath.Join(dir, "worker"), filepath.Join(dir, "overlay.json")
	encoded, err := json.Marshal(map[string]any{"Replace": replaced})
	if err := errors.Join(err, os.WriteFile(overlay, encoded, 0o600)); err != nil {
		return "", err
	}
	// Without debugging information it links sooner.
	build := exec.Command("go", "build", "-ldflags=-w", "-overlay", overlay, "-o", binary, ".")
	build.Stderr = os.Stderr
	return binary, build.Run()
}
