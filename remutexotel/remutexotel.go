// Package remutexotel reports remutex's waits, holds and losses to OpenTelemetry.
//
//	telemetry, err := remutexotel.Instrument(remutexotel.Config{})
//	...
//	locks, err := remutex.New(rdb, telemetry)
package remutexotel

import (
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/remutex/remutex"
)

const scope = "github.com/remutex/remutex/remutexotel"

// Config's zero value uses the global providers and labels no metric by lock.
type Config struct {
	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
	// Label, if set, gives metrics the attribute remutex.lock. It should map the
	// names to few values, such as "order" for "order:1234".
	Label func(name string) string
}

type observer struct {
	label                 func(name string) string
	tracer                trace.Tracer
	waits, holds          metric.Float64Histogram
	losses, renewalErrors metric.Int64Counter
}

// Instrument returns the option that turns the telemetry on.
func Instrument(cfg Config) (remutex.Option, error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	meter := cfg.MeterProvider.Meter(scope)
	seconds := func(name, description string) (metric.Float64Histogram, error) {
		// The default buckets are made for milliseconds.
		return meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60, 300, 1800))
	}
	o := observer{label: cfg.Label, tracer: cfg.TracerProvider.Tracer(scope)}
	var errs [4]error
	o.waits, errs[0] = seconds("remutex.wait.duration", "Time from asking for a lock to getting it or giving up.")
	o.holds, errs[1] = seconds("remutex.hold.duration", "Time from getting a lock to its last unlock.")
	o.losses, errs[2] = meter.Int64Counter("remutex.losses", metric.WithDescription("Locks lost while held."))
	o.renewalErrors, errs[3] = meter.Int64Counter("remutex.renewal.errors", metric.WithDescription("Renewals that failed."))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return remutex.WithObserver(o.observe), nil
}

func (o observer) observe(ctx context.Context, e remutex.Event) {
	var kind []attribute.KeyValue
	if e.Lock != remutex.KindMutex {
		kind = []attribute.KeyValue{attribute.Stringer("remutex.kind", e.Lock)}
	}
	labels := kind
	if o.label != nil {
		labels = append(labels, text("remutex.lock", o.label(e.Name)))
	}
	switch e.Kind {
	case remutex.EventWait:
		outcome := attribute.String("remutex.outcome", outcomeOf(e.Err))
		o.waits.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(append(labels, outcome)...))
		_, span := o.tracer.Start(ctx, "remutex.wait", trace.WithTimestamp(e.Start), trace.WithAttributes(append(kind, text("remutex.name", e.Name), outcome)...))
		if e.Err != nil && !errors.Is(e.Err, remutex.ErrBusy) {
			span.SetStatus(codes.Error, e.Err.Error())
		}
		span.End(trace.WithTimestamp(e.Start.Add(e.Duration)))
	case remutex.EventHold:
		o.holds.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(labels...))
	case remutex.EventLoss:
		o.losses.Add(ctx, 1, metric.WithAttributes(labels...))
	case remutex.EventRenewalError:
		o.renewalErrors.Add(ctx, 1, metric.WithAttributes(labels...))
	}
}

// text keeps a name of arbitrary bytes from failing a whole OTLP export.
func text(key, value string) attribute.KeyValue {
	return attribute.String(key, strings.ToValidUTF8(value, "\uFFFD"))
}

func outcomeOf(err error) string {
	switch {
	case err == nil:
		return "acquired"
	case errors.Is(err, remutex.ErrBusy):
		return "busy"
	case errors.Is(err, remutex.ErrUnavailable):
		return "unavailable"
	}
	return "error"
}
