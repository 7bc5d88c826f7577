-- What the sink stores, with a record of format 2, for a table that is being read again.
-- The record has no source id, since that has the server's address. Never edit this file.
CREATE SCHEMA cdc;
CREATE TABLE cdc.cdc_mirrors (mirror regclass PRIMARY KEY, record text NOT NULL,
  is_users boolean NOT NULL, oldest bigint NOT NULL, tracked_since bigint, read_since bigint);
CREATE TABLE cdc.cdc_mirror_rows (mirror regclass NOT NULL, id bytea NOT NULL, version bigint NOT NULL);
CREATE TABLE t (id integer PRIMARY KEY, n integer);
INSERT INTO t VALUES (1, 0), (9, 9);
INSERT INTO cdc.cdc_mirrors VALUES ('t', '{"cdc_format":2,"source":["to_pg_stored_mysql","t"],"change":null,"version":0,"owes_snapshot":false,"pipeline":"to_pg_stored_mysql","run":1700000000000000000,"key":["id"],"layout":null,"columns":[{"source":"id","name":"id","type":"integer"},{"source":"n","name":"n","type":"integer"}]}',
  false, 1700000000000000000, 1700000000000000100, 1700000000000000100);
INSERT INTO cdc.cdc_mirror_rows VALUES ('t', sha256('(9)'), 1700000000000000101);
