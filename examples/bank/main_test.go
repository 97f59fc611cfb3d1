package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/remutex/remutex/internal/redistest"
)

const asProgram = "BANK_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	redistest.AwaitQuiet()
	goleak.VerifyTestMain(m)
}

func expectNothingLost(t *testing.T, url string) {
	t.Parallel()
	program := exec.Command(os.Args[0])
	program.Env = append(os.Environ(), asProgram+"=1", "REDIS_URL="+url)
	output, err := program.CombinedOutput()
	t.Logf("\n%s", output)
	if err != nil || !strings.Contains(string(output), "is killed") || !strings.Contains(string(output), "nothing was lost") {
		t.Errorf("the example failed: %v", err)
	}
}

func TestEmbeddedServer(t *testing.T) { expectNothingLost(t, "") }

func TestRealServer(t *testing.T) {
	expectNothingLost(t, "redis://"+redistest.Run(t, redistest.Start).Addr)
}
