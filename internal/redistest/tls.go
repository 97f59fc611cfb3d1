package redistest

import (
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

// TLSServer is the encrypted port of a server.
type TLSServer struct {
	Addr        string
	Certificate *x509.Certificate
	CertFile    string
}

// RunTLS starts a server with a TLS port, and stops it when the test ends.
func RunTLS(t testing.TB) TLSServer {
	t.Helper()
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	borrowed := httptest.NewTLSServer(http.NotFoundHandler()) // for its loopback certificate
	borrowed.Close()
	key, err := x509.MarshalPKCS8PrivateKey(borrowed.TLS.Certificates[0].PrivateKey)
	check(err)
	file := filepath.Join(t.TempDir(), "server.pem")
	check(os.WriteFile(file, append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: borrowed.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), 0o600))
	number, reservation, err := ReservePort()
	check(err)
	port := strconv.Itoa(number)
	t.Cleanup(func() { _ = reservation.Close() })
	Run(t, Start, "--tls-port", port, "--tls-cert-file", file, "--tls-key-file", file, "--tls-auth-clients", "no")
	return TLSServer{"127.0.0.1:" + port, borrowed.Certificate(), file}
}
