package main

import (
	"context"
	"database/sql"
	"errors"
)

// sqlAccount keeps its balance in a row, beside the latest token. The statements
// are the same in SQLite and PostgreSQL.
type sqlAccount struct {
	db *sql.DB
	id string
}

const schema = `CREATE TABLE accounts (id TEXT PRIMARY KEY, balance BIGINT NOT NULL, fence BIGINT NOT NULL DEFAULT 0)`

func (a sqlAccount) read(ctx context.Context, fence int64) (balance int64, err error) {
	err = a.db.QueryRowContext(ctx,
		`UPDATE accounts SET fence = $1 WHERE id = $2 AND fence <= $1 RETURNING balance`, fence, a.id).Scan(&balance)
	return balance, staleIfNoRow(err)
}

func (a sqlAccount) write(ctx context.Context, fence, balance int64) error {
	err := a.db.QueryRowContext(ctx,
		`UPDATE accounts SET balance = $1 WHERE id = $2 AND fence = $3 RETURNING balance`, balance, a.id, fence).Scan(&balance)
	return staleIfNoRow(err)
}

func staleIfNoRow(err error) error {
	if errors.Is(err, sql.ErrNoRows) {
		return errStale
	}
	return err
}
