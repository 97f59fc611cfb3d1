package remutexotel_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/goleak"

	"github.com/remutex/remutex"
	"github.com/remutex/remutex/remutexotel"
	"github.com/remutex/remutex/remutextest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type recorder struct {
	option  remutex.Option
	metrics *metric.ManualReader
	spans   *tracetest.SpanRecorder
	tracing *trace.TracerProvider
}

func record(t *testing.T, label func(string) string) recorder {
	r := recorder{metrics: metric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	r.tracing = trace.NewTracerProvider(trace.WithSpanProcessor(r.spans))
	var err error
	r.option, err = remutexotel.Instrument(remutexotel.Config{
		MeterProvider: metric.NewMeterProvider(metric.WithReader(r.metrics)), TracerProvider: r.tracing, Label: label,
	})
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func (r recorder) expect(t *testing.T, want ...string) {
	t.Helper()
	var collected metricdata.ResourceMetrics
	if err := r.metrics.Collect(t.Context(), &collected); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				got = append(got, fmt.Sprintf("%s{%s} %d in %gs", m.Name, p.Attributes.Encoded(attribute.DefaultEncoder()), p.Count, p.Sum))
			}
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				got = append(got, fmt.Sprintf("%s{%s} %d", m.Name, p.Attributes.Encoded(attribute.DefaultEncoder()), p.Value))
			}
		}
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestWaitsHoldsAndLosses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := record(t, nil)
		locks := remutextest.New(t, r.option)
		mu, rival := locks.Mutex("order:1"), remutextest.Rival(t, locks, remutex.WithObserver(nil), remutex.NonReentrant()).Mutex("order:1")
		rival.Lock()
		time.AfterFunc(2*time.Second, rival.Unlock)
		if mu.TryLock() {
			t.Fatal("two holders")
		}
		ctx, parent := r.tracing.Tracer("test").Start(t.Context(), "request")
		err := mu.Do(ctx, func(context.Context) error {
			time.Sleep(3 * time.Second)
			remutextest.Lose(t, locks, "order:1")
			return nil
		})
		if !errors.Is(err, remutex.ErrLost) {
			t.Fatal(err)
		}
		r.expect(t, "remutex.hold.duration{} 1 in 3s", "remutex.losses{} 1",
			"remutex.wait.duration{remutex.outcome=acquired} 1 in 2s", "remutex.wait.duration{remutex.outcome=busy} 1 in 0s")
		span := r.spans.Ended()[1]
		if span.Parent().SpanID() != parent.SpanContext().SpanID() || span.EndTime().Sub(span.StartTime()) != 2*time.Second ||
			!slices.Contains(span.Attributes(), attribute.String("remutex.name", "order:1")) {
			t.Errorf("the span is %+v", span)
		}
	})
}

func TestFaultsWithALabel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, server := record(t, func(name string) string { return name[:5] }), miniredis.NewMiniRedis()
		defer server.Close()
		rdb := redis.NewClient(&redis.Options{
			Addr: "127.0.0.1:1", Dialer: func(context.Context, string, string) (net.Conn, error) { return server.Dial() },
		})
		defer func() { _ = rdb.Close() }()
		locks, err := remutex.New(rdb, r.option)
		if err != nil {
			t.Fatal(err)
		}
		locks.Mutex("order:1").Lock()
		server.SetError("ERR broken")
		time.Sleep(10*time.Second + time.Millisecond) // just past the first renewal
		locks.Mutex("order:2").TryLock()
		r.expect(t, "remutex.renewal.errors{remutex.lock=order} 1",
			"remutex.wait.duration{remutex.lock=order,remutex.outcome=acquired} 1 in 0s",
			"remutex.wait.duration{remutex.lock=order,remutex.outcome=unavailable} 1 in 0s")
		if status := r.spans.Ended()[1].Status(); status.Code != codes.Error {
			t.Errorf("the span's status is %v", status)
		}
		server.SetError("")
		if err := locks.Close(); err != nil {
			t.Error(err)
		}
	})
}

func TestReadersAndPermitsHaveAKind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := record(t, nil)
		locks, idle := remutextest.New(t, r.option), func(context.Context) error { return nil }
		if err := errors.Join(locks.RWMutex("a").Reader().Do(t.Context(), idle), locks.Semaphore("b", 2).Do(t.Context(), 1, idle)); err != nil {
			t.Fatal(err)
		}
		r.expect(t, "remutex.hold.duration{remutex.kind=reader} 1 in 0s", "remutex.hold.duration{remutex.kind=semaphore} 1 in 0s",
			"remutex.wait.duration{remutex.kind=reader,remutex.outcome=acquired} 1 in 0s",
			"remutex.wait.duration{remutex.kind=semaphore,remutex.outcome=acquired} 1 in 0s")
	})
}
