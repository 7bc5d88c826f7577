use cdc_core::{TableFilter, TablePattern};

#[test]
fn a_pattern_matches_whole_names() {
    let cases = [
        ("shop.*", ("shop", "a.b"), true),
        ("shop.*", ("shop2", "a"), false),
        ("shop.*", ("shop.x", "a"), false),
        ("shop.*", ("Shop", "a"), false),
        ("*", ("any", "thing"), true),
        ("*.order?", ("x", "orders"), true),
        ("*.order?", ("x", "order"), false),
        (r"a\.b.v\*", ("a.b", "v*"), true),
        (r"a\.b.v\*", ("a.b", "v1"), false),
        ("my-db.t$1*", ("my-db", "t$12"), true),
        (r"/shop_\d+\.(a|b)/", ("shop_12", "b"), true),
        (r"/shop_\d+\.(a|b)/", ("shop_12", "bb"), false),
        (r"/x\.a|x\.b/", ("x", "ab"), false),
    ];
    for (pattern, (namespace, table), expected) in cases {
        assert_eq!(
            pattern.parse::<TablePattern>().unwrap().matches(namespace, table),
            expected,
            "{pattern} on {namespace}.{table}"
        );
    }
}

#[test]
fn exclusion_wins() {
    let filter = TableFilter::new(&["shop.*", "crm.users"], &["shop.tmp_*", "/.*_old/"]).unwrap();
    let passes = ["sku", "tmp_1", "sku_old"].map(|table| filter.matches("shop", table));
    assert_eq!(
        (passes, filter.matches("crm", "users"), filter.matches("crm", "notes")),
        ([true, false, false], true, false)
    );
}

#[test]
fn a_pattern_that_could_not_mean_what_was_meant_is_refused() {
    let cases = [
        ("orders", "database.table"),
        ("a.b.c", "database.table"),
        (r"shop\.orders", "database.table"),
        (r"shop\..*", r"/shop\..*/"),
        ("shop.a,shop.b", "item of its own"),
        ("`shop`.`a`", "unquoted"),
        ("shop.%", "unquoted"),
        ("shop.(a|b)", "between slashes"),
        ("/a)|(b/", "regex parse error"),
    ];
    for (pattern, expected) in cases {
        let error = pattern.parse::<TablePattern>().unwrap_err().to_string();
        assert!(error.contains(pattern) && error.contains(expected), "{error}");
    }
}
