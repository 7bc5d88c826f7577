use cdc_testkit::Project;

const VALID: &str = r#"name = "shop"
[source]
url = "mysql://cdc:hunter2@127.0.0.1:1"

[[transforms]]
type = "mask_columns"
columns = ["email"]

[[transforms]]
type = "rule"
label = "low"
when = "fell_below('stock', 30)"

[[sinks]]
type = "rabbitmq"
url = "amqp://cdc:hunter2@127.0.0.1:2"
queue = "changes"
spool = { path = "spool" }

[[sinks.routes]]
label = "low"
exchange = "alerts"
"#;

#[test]
fn an_error_names_its_key_and_line_and_never_the_password() {
    let long = format!("\"{}\"", "q".repeat(256));
    let cases = [
        ("mask_columns", "mask", "line 6: transforms.type: expected \"keep_columns\" or"),
        ("columns = ", "column = ", "line 7: transforms.column: unknown key"),
        ("[\"email\"]", "[]", "line 7: transforms.columns: the list is empty"),
        ("[\"email\"]", "'a'\nmask = 'hash'", "transforms.secret: this key is missing"),
        (
            "[\"email\"]",
            "'a'\nsecret = 'hunter2'",
            "line 8: transforms.secret: this is for mask = \"hash\"",
        ),
        (
            "[\"email\"]",
            "'a'\ntables = 'users'",
            "line 8: transforms.tables: table pattern 'users'",
        ),
        (
            "mask_columns\"\ncolumns",
            "skip_operations\"\noperations",
            "line 7: transforms.operations: expected \"read\"",
        ),
        (
            "mask_columns\"\ncolumns = [\"email\"]",
            "rename_tables\"\nto = 'x'",
            "line 7: transforms.to: \"x\" cannot name",
        ),
        (
            "fell_below('stock', 30)",
            "stock < 30",
            "line 12: transforms.when: stock means nothing here",
        ),
        ("amqp://", "http://", "line 16: sinks.url: a RabbitMQ URL starts with amqp://"),
        ("hunter2@127.0.0.1:2", "1/hunter2@127.0.0.1:2", "sinks.url: the URL has an @"),
        (":2\"", ":2?ssl-ca=a.pem\"", "so it must start with amqps://"),
        (":2\"", ":2?heartbeat=0\"", "heartbeat is from 1"),
        ("\"changes\"", "\"{db}\"", "line 17: sinks.queue: \"{db}\" cannot be a name"),
        ("\"changes\"", &long, "longer than AMQP's 255 bytes"),
        ("\"changes\"", "'a'\nexchange = 'b'", "line 17: sinks.queue: a message goes either"),
        (
            "exchange = ",
            "routing_key = ",
            "line 22: sinks.routes.routing_key: a routing key needs an exchange",
        ),
        (
            "exchange = \"alerts\"",
            "",
            "line 20: sinks.routes: a route needs a queue or an exchange",
        ),
        (
            "{ path = \"spool\" }",
            "true",
            "line 18: sinks.spool: expected one [sinks.spool] section",
        ),
        (
            "\"spool\" }",
            "'a', max_size = 100 }",
            "sinks.spool.max_size: expected a size of 64KiB or more",
        ),
        (
            "\"alerts\"",
            "'a'\n[[sinks]]\ntype = 'stdout'\nspool.path = './spool/'",
            "another sink writes to this",
        ),
        (
            "\"alerts\"",
            "'a'\n[[sinks]]\ntype = 'kafka'\nurl = 'kafka://127.0.0.1:3'\nexactly_once = true\nspool.path = 'b'",
            "a sink with a spool cannot be exactly once",
        ),
    ];
    Project::assert_refused(VALID, &cases);
}
