-- Only the schema `made` is captured. Tables can move to `side`, and `tools` has the rest.
CREATE SCHEMA side;
CREATE SCHEMA tools;

CREATE TYPE tools.mood AS ENUM ('l0', 'l1');
CREATE TYPE tools.size AS ENUM ('l2', 'l3', 'l4');
CREATE TYPE tools.place AS (a int, b text);
CREATE TYPE tools.visit AS (a tools.mood, b tools.place[]);
CREATE TYPE tools.sizes AS RANGE (subtype = tools.size);
CREATE DOMAIN tools.amount AS int DEFAULT 7;
CREATE DOMAIN tools.positive AS int CHECK (VALUE >= 0);
CREATE DOMAIN tools.temper AS tools.mood;
CREATE DOMAIN tools.route AS tools.place[];

-- The text of some value of any type.
CREATE FUNCTION tools.sample(type_id oid, n int) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
  t pg_type := (SELECT pg_type FROM pg_type WHERE oid = type_id);
BEGIN
  RETURN CASE
    WHEN t.typtype = 'd' THEN tools.sample(t.typbasetype, n)
    WHEN t.typtype = 'e' THEN (
      SELECT (array_agg(enumlabel ORDER BY oid))[n % count(*) + 1] FROM pg_enum WHERE enumtypid = t.oid)
    WHEN t.typtype = 'c' THEN (
      SELECT format('(%s)', string_agg(to_json(tools.sample(atttypid, n + attnum))::text, ',' ORDER BY attnum))
      FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
    WHEN t.typtype = 'r' THEN (
      SELECT format('[%s,)', tools.sample(rngsubtype, n)) FROM pg_range WHERE rngtypid = t.oid)
    WHEN t.typtype = 'm' THEN (
      SELECT format('{%s}', tools.sample(rngtypid, n)) FROM pg_range WHERE rngmultitypid = t.oid)
    WHEN t.typcategory = 'A' THEN ARRAY[tools.sample(t.typelem, n), tools.sample(t.typelem, n + 1)]::text
    WHEN t.typcategory = 'I' THEN format('10.0.0.%s/32', n % 200)
    WHEN t.typcategory = 'D' THEN format('2020-01-%s 10:00:00', n % 20 + 1)
    WHEN t.typcategory = 'B' THEN (n % 2 = 0)::text
    -- Long and random enough to be stored out of line.
    WHEN t.typname = 'text' AND n % 13 = 0 THEN (
      SELECT string_agg(md5((n + i)::text), '') FROM generate_series(1, 150) i)
    ELSE (n % 100)::text END;
END $$;

-- Inserts the row with this id, with a value in most columns.
CREATE PROCEDURE tools.put(target regclass, id int, n int) LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE (
    SELECT format('INSERT INTO %s (%s) VALUES (%s)', target, string_agg(quote_ident(attname), ', '),
      string_agg(quote_literal(CASE attname WHEN 'id' THEN id::text ELSE tools.sample(atttypid, n + attnum) END), ', '))
    FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
      AND (attname = 'id' OR attnotnull OR (n + attnum) % 5 > 0));
END $$;

-- Inserts those of some ten rows that the table takes.
CREATE PROCEDURE tools.fill(target regclass, n int) LANGUAGE plpgsql AS $$
BEGIN
  FOR id IN n % 4 .. 39 BY 4 LOOP
    BEGIN
      CALL tools.put(target, id, n + id);
    EXCEPTION WHEN integrity_constraint_violation THEN
    END;
  END LOOP;
END $$;

CREATE TABLE t0 (id int PRIMARY KEY, a tools.mood, b text, c tools.visit);
CREATE TABLE t1 (id int PRIMARY KEY, a int, b tools.sizes) PARTITION BY RANGE (id);
CREATE TABLE p0 PARTITION OF t1 FOR VALUES FROM (0) TO (10);
CREATE TABLE p1 PARTITION OF t1 FOR VALUES FROM (10) TO (20);
CALL tools.fill('t0', 0);
CALL tools.fill('t1', 1);
