//! The grammar is tested against servers. These are for what no server would log.

use super::*;

fn effect(sql: &str) -> StatementEffect {
    Parser::new(sql, "d", Dialect::default()).effect()
}

#[test]
fn unknown_syntax_is_charged_to_the_one_table_that_it_is_about() {
    for sql in [
        "ALTER TABLE t ADD a quaternion",
        "ALTER TABLE t ADD a int LEVITATING",
        "ALTER TABLE t LOCK = NONE, TRANSPOSE",
        "CREATE TABLE t (a int",
    ] {
        let effect = effect(sql);
        let (StatementEffect::Alter { clauses: Err(_), name }
        | StatementEffect::Create { creation: Err(_), name, .. }) = &effect
        else {
            panic!("{sql} is read as {effect:?}");
        };
        assert_eq!((name.to_string(), effect.redefined()), ("d.t".into(), vec![name]));
    }
}

#[test]
fn an_unknown_statement_may_write_to_any_table_that_it_names() {
    let StatementEffect::Write(Write { mentioned, .. }) =
        effect("MERGE `e`.u USING 'd.text' /* d.comment */")
    else {
        panic!()
    };
    assert_eq!(
        mentioned.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["d.MERGE", "d.USING", "e.u"]
    );
}

#[test]
fn no_depth_of_nesting_overflows_the_stack() {
    let starts = [
        "CREATE TABLE t ",
        "CREATE TABLE t (a int DEFAULT ",
        "ALTER TABLE t ADD ",
        "ALTER TABLE t ADD KEY ",
        "ALTER TABLE t ADD CHECK ",
    ];
    for start in starts {
        for unit in ["(", "-", "/*!", "_utf8 ", "CONSTRAINT ", "(a, "] {
            let effect = effect(&(start.to_string() + &unit.repeat(20_000)));
            assert!(
                matches!(effect, StatementEffect::Create { .. } | StatementEffect::Alter { .. }),
                "{start}{unit}"
            );
        }
    }
}
