//! Users, their roles, and the table between them.

use fastrand::Rng;

use super::views::Oracle;

pub const TABLES: &str = "
    CREATE TABLE users (id int PRIMARY KEY, name varchar(20), seen int);
    CREATE TABLE user_role (user_id int, role_id int, PRIMARY KEY (user_id, role_id));
    CREATE INDEX by_role ON user_role (role_id);
    CREATE TABLE roles (id int PRIMARY KEY, name varchar(20));
    INSERT INTO users (id, name) VALUES (1, 'ann'), (2, 'bob'), (3, 'cy');
    INSERT INTO roles VALUES (10, 'admin'), (20, 'editor');
    INSERT INTO user_role VALUES (1, 20), (1, 10), (2, 20)";

pub const SQL: &str = "
    select u.id, u.name, ur.role_id, r.name as role
    from users u
    left join user_role ur on ur.user_id = u.id
    left join roles r on r.id = ur.role_id";

pub const ORACLE: Oracle<'_> = Oracle {
    scalars: (&["id", "name"], "SELECT id, id, name FROM users"),
    arrays: &[
        ("role_id", "SELECT user_id, role_id FROM user_role ORDER BY role_id"),
        (
            "role",
            "SELECT user_id, name FROM user_role LEFT JOIN roles r ON r.id = role_id ORDER BY role_id",
        ),
    ],
};

/// One transaction of changes to any of the three.
pub fn transaction(random: &mut Rng, users: u32) -> String {
    let mut sql = "BEGIN;".to_string();
    for _ in 0..random.u8(1..5) {
        let [user, other_user] = [(); 2].map(|()| random.u32(..users));
        let [role, other_role] = [(); 2].map(|()| random.u32(..8));
        let name: String = (0..4).map(|_| random.lowercase()).collect();
        let link = format!("user_id = {user} AND role_id = {role}");
        sql += &match random.u8(..14) {
            0..2 => format!(
                "DELETE FROM users WHERE id = {user}; INSERT INTO users VALUES ({user}, '{name}', 0);"
            ),
            2 => format!("UPDATE users SET name = '{name}' WHERE id = {user};"),
            3 => format!(
                "DELETE FROM users WHERE id = {other_user}; UPDATE users SET id = {other_user} WHERE id = {user};"
            ),
            4..7 => format!(
                "DELETE FROM user_role WHERE {link}; INSERT INTO user_role VALUES ({user}, {role});"
            ),
            7 => format!("DELETE FROM user_role WHERE user_id = {user} AND role_id >= {role};"),
            8 => format!(
                "DELETE FROM user_role WHERE user_id = {other_user}; UPDATE user_role SET user_id = {other_user} WHERE user_id = {user};"
            ),
            9 | 10 => format!(
                "DELETE FROM roles WHERE id = {role}; INSERT INTO roles VALUES ({role}, '{name}');"
            ),
            11 => format!("UPDATE roles SET name = '{name}' WHERE id = {role};"),
            12 => format!(
                "DELETE FROM roles WHERE id = {other_role}; UPDATE roles SET id = {other_role} WHERE id = {role};"
            ),
            _ => format!("DELETE FROM roles WHERE id = {role};"),
        };
    }
    sql + "COMMIT"
}

/// A table of the numbers from 0 to 999.
pub fn numbers() -> String {
    let rows: Vec<_> = (0..1000).map(|number| format!("({number})")).collect();
    format!(
        "CREATE TABLE numbers (n int PRIMARY KEY); INSERT INTO numbers VALUES {}",
        rows.join(",")
    )
}
