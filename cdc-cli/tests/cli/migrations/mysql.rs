//! Migrations in the SQL that frameworks and tools send to MySQL.

use cdc_testkit::{ClickHouse, Mirror, MySql, Version};

/// Each item is one migration, with the application's writes after it.
const RAILS: &[&str] = &[
    "CREATE TABLE `schema_migrations` (`version` varchar(255) NOT NULL PRIMARY KEY);
     CREATE TABLE `ar_internal_metadata` (`key` varchar(255) NOT NULL PRIMARY KEY, `value` varchar(255), \
     `created_at` datetime(6) NOT NULL, `updated_at` datetime(6) NOT NULL);
     INSERT INTO `ar_internal_metadata` VALUES ('environment', 'production', NOW(6), NOW(6))",
    "CREATE TABLE `users` (`id` bigint NOT NULL AUTO_INCREMENT PRIMARY KEY, `name` varchar(255), \
     `age` int, `admin` tinyint(1) DEFAULT FALSE NOT NULL, `created_at` datetime(6) NOT NULL, \
     UNIQUE INDEX `index_users_on_name` (`name`)) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4;
     INSERT INTO `users` (`name`, `age`, `created_at`) VALUES ('Ann', 30, NOW(6)), ('Bo', NULL, NOW(6))",
    "CREATE TABLE `posts` (`id` bigint NOT NULL AUTO_INCREMENT PRIMARY KEY, `user_id` bigint NOT NULL, \
     `body` text, INDEX `index_posts_on_user_id` (`user_id`), CONSTRAINT `fk_rails_5b5ddfd518`
FOREIGN KEY (`user_id`)
  REFERENCES `users` (`id`)
);
     INSERT INTO `posts` (`user_id`, `body`) VALUES (1, 'Grüße 🙂'), (2, NULL)",
    "CREATE TABLE `posts_tags` (`post_id` bigint NOT NULL, `tag_id` bigint NOT NULL);
     INSERT INTO `posts_tags` VALUES (1, 1), (1, 1), (2, 1); DELETE FROM `posts_tags` LIMIT 1",
    "UPDATE `users` SET `age`=0 WHERE `age` IS NULL; ALTER TABLE `users` CHANGE `age` `age` int NOT NULL;
     ALTER TABLE `users` ALTER COLUMN `age` SET DEFAULT 18",
    "ALTER TABLE `users` ADD `role` int DEFAULT 0 NOT NULL AFTER `name`, ADD `balance` decimal(10,2) \
     DEFAULT 0.0, DROP COLUMN `admin`, ADD INDEX `index_users_on_role` (`role`)",
    "ALTER TABLE `users` RENAME COLUMN `name` TO `login`;
     ALTER TABLE `users` RENAME INDEX `index_users_on_name` TO `index_users_on_login`",
    "ALTER TABLE `users` CHANGE `role` `role` varchar(255) DEFAULT 'member' NOT NULL COMMENT 'Who it is';
     INSERT INTO `users` (`login`, `created_at`) VALUES ('Cy', NOW(6))",
    "RENAME TABLE `posts` TO `articles`; ALTER TABLE `articles` DROP FOREIGN KEY `fk_rails_5b5ddfd518`;
     DROP INDEX `index_posts_on_user_id` ON `articles`; UPDATE `articles` SET `body` = 'new' WHERE `id` = 2",
    "ALTER TABLE `posts_tags` ADD `id` bigint NOT NULL AUTO_INCREMENT PRIMARY KEY;
     INSERT INTO `schema_migrations` (`version`) VALUES ('20260131090000')",
];

const DJANGO: &[&str] = &[
    "CREATE TABLE `django_migrations` (`id` bigint AUTO_INCREMENT NOT NULL PRIMARY KEY, `app` varchar(255) \
     NOT NULL, `name` varchar(255) NOT NULL, `applied` datetime(6) NOT NULL);
     CREATE TABLE `shop_item` (`id` integer AUTO_INCREMENT NOT NULL PRIMARY KEY, `title` varchar(30) NULL, \
     `stock` integer UNSIGNED NOT NULL CHECK (`stock` >= 0), `weight` double precision NOT NULL);
     INSERT INTO `shop_item` (`title`, `stock`, `weight`) VALUES ('pen', 1, 0.5), (NULL, 2, 1.25)",
    "ALTER TABLE `shop_item` ADD COLUMN `active` bool DEFAULT 1 NOT NULL;
     ALTER TABLE `shop_item` ALTER COLUMN `active` DROP DEFAULT;
     ALTER TABLE `shop_item` ADD COLUMN `added` datetime(6) DEFAULT '2026-01-31 09:00:00.123456' NOT NULL;
     ALTER TABLE `shop_item` ALTER COLUMN `added` DROP DEFAULT",
    "ALTER TABLE `shop_item` ADD COLUMN `notes` longtext DEFAULT ('none') NOT NULL;
     ALTER TABLE `shop_item` ALTER COLUMN `notes` DROP DEFAULT",
    "ALTER TABLE `shop_item` ALTER COLUMN `title` SET DEFAULT 'untitled';
     UPDATE `shop_item` SET `title` = 'untitled' WHERE `title` IS NULL;
     ALTER TABLE `shop_item` MODIFY `title` varchar(200) NOT NULL;
     ALTER TABLE `shop_item` ALTER COLUMN `title` DROP DEFAULT",
    "ALTER TABLE `shop_item` ADD COLUMN `parent_id` integer NULL , ADD CONSTRAINT \
     `shop_item_parent_id_5d1b7c3a_fk_shop_item_id` FOREIGN KEY (`parent_id`) REFERENCES `shop_item`(`id`);
     UPDATE `shop_item` SET `parent_id` = 1 WHERE `id` = 2;
     ALTER TABLE `shop_item` ADD CONSTRAINT `shop_item_title_9f0c1d2e_uniq` UNIQUE (`title`, `parent_id`)",
    "ALTER TABLE `shop_item` DROP FOREIGN KEY `shop_item_parent_id_5d1b7c3a_fk_shop_item_id`;
     ALTER TABLE `shop_item` MODIFY `id` bigint AUTO_INCREMENT NOT NULL;
     ALTER TABLE `shop_item` MODIFY `parent_id` bigint NULL;
     ALTER TABLE `shop_item` ADD CONSTRAINT `shop_item_parent_id_5d1b7c3a_fk` FOREIGN KEY (`parent_id`) \
     REFERENCES `shop_item` (`id`); UPDATE `shop_item` SET `stock` = `stock` + 1",
    "ALTER TABLE `shop_item` MODIFY `weight` numeric(6, 1) NOT NULL; ALTER TABLE `shop_item` DROP COLUMN `active`;
     RENAME TABLE `shop_item` TO `shop_product`;
     INSERT INTO `django_migrations` (`app`, `name`, `applied`) VALUES ('shop', '0007_product', NOW(6))",
];

const FLYWAY: &[&str] = &[
    "CREATE TABLE `$db`.`flyway_schema_history` (
    `installed_rank` INT NOT NULL,
    `version` VARCHAR(50),
    `description` VARCHAR(200) NOT NULL,
    `checksum` INT,
    `installed_on` TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
    `success` BOOL NOT NULL,
    CONSTRAINT `flyway_schema_history_pk` PRIMARY KEY (`installed_rank`)
) ENGINE=InnoDB;
     CREATE INDEX `flyway_schema_history_s_idx` ON `$db`.`flyway_schema_history` (`success`)",
    "-- V1__orders.sql
     create table if not exists orders (
         id int unsigned not null auto_increment, -- the key
         state enum('new', 'paid') not null default 'new',
         note varchar(20) character set latin1,
         primary key (id)
     ) engine = InnoDB comment = 'Orders; all of them';
     insert into orders (state, note) values ('new', 'café'), ('paid', null)",
    "/* V2__states.sql */ alter table orders modify state enum('draft', 'new', 'paid') not null default 'draft',
         add updated_at timestamp not null default current_timestamp on update current_timestamp;
     alter table orders convert to character set utf8mb4 collate utf8mb4_unicode_ci;
     insert into orders (note) values ('🙂')",
    "set @ddl = if((select count(*) from information_schema.columns where table_schema = database() \
     and column_name = 'total') = 0, 'alter table orders add total int as (char_length(note) * 10) stored', 'do 0');
     prepare migration from @ddl; execute migration; deallocate prepare migration",
    "create table orders_backup as select id, note from orders;
     create table orders_v2 like orders; insert into orders_v2 (id, state) select id, state from orders;
     drop table orders; alter table orders_v2 rename to orders; truncate table orders_backup;
     INSERT INTO `flyway_schema_history` VALUES (1, '4', 'rebuild', -1996767037, DEFAULT, 1)",
];

const ONLINE: &[&str] = &[
    "create /* gh-ost */ table `$db`.`_users_ghc` (id bigint unsigned auto_increment, hint varchar(64) \
     charset ascii not null, primary key(id)) auto_increment=256; insert into `_users_ghc` values (1, 'heartbeat');
     create /* gh-ost */ table `$db`.`_users_gho` like `$db`.`users`;
     alter /* gh-ost */ table `$db`.`_users_gho` add column seen date, modify age bigint not null;
     insert /* gh-ost `$db`.`users` */ ignore into `_users_gho` (id, login, role, age, created_at) \
     (select id, login, role, age, created_at from `users` force index (`PRIMARY`) lock in share mode);
     create /* gh-ost */ table `_users_del` (id int auto_increment primary key) comment='ghost-cut-over-sentry';
     drop /* gh-ost */ table if exists `_users_del`;
     rename /* gh-ost */ table `users` to `_users_del`, `_users_gho` to `users`;
     drop /* gh-ost */ table if exists `_users_ghc`, `_users_del`; update users set seen = '2026-01-31' where id = 1",
    "CREATE TABLE `$db`.`_articles_new` (
  `id` bigint NOT NULL AUTO_INCREMENT,
  `user_id` bigint NOT NULL,
  `body` text,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB AUTO_INCREMENT=3 DEFAULT CHARSET=utf8mb4;
     ALTER TABLE `_articles_new` CHANGE body content mediumtext;
     CREATE TRIGGER `pt_osc_articles_ins` AFTER INSERT ON `articles` FOR EACH ROW \
     REPLACE INTO `_articles_new` VALUES (NEW.`id`, NEW.`user_id`, NEW.`body`);
     INSERT INTO articles VALUES (3, 1, 'meanwhile');
     INSERT LOW_PRIORITY IGNORE INTO `_articles_new` SELECT * FROM `articles` LOCK IN SHARE MODE;
     RENAME TABLE `articles` TO `_articles_old`, `_articles_new` TO `articles`; DROP TABLE IF EXISTS `_articles_old`",
];

const PARTITIONS: &[&str] = &[
    "CREATE TABLE events (id int NOT NULL, day date NOT NULL, PRIMARY KEY (id, day));
     INSERT INTO events VALUES (1, '2026-01-05'), (2, '2026-02-05'), (3, '2026-03-05'), (4, '2026-04-05');
     ALTER TABLE events PARTITION BY RANGE COLUMNS (day) (PARTITION jan VALUES LESS THAN ('2026-02-01'), \
     PARTITION feb VALUES LESS THAN ('2026-03-01'), PARTITION future VALUES LESS THAN (MAXVALUE))",
    "ALTER TABLE events REORGANIZE PARTITION future INTO (PARTITION mar VALUES LESS THAN ('2026-04-01'), \
     PARTITION future VALUES LESS THAN (MAXVALUE))",
    "UPDATE events SET id = 10 WHERE id = 1; ALTER TABLE events DROP PARTITION jan",
    "CREATE TABLE events_feb LIKE events; ALTER TABLE events_feb REMOVE PARTITIONING;
     ALTER TABLE events EXCHANGE PARTITION feb WITH TABLE events_feb",
    "ALTER TABLE events TRUNCATE PARTITION mar; INSERT INTO events VALUES (5, '2026-03-06')",
];

async fn mirror_of(version: Version, name: &str) -> Mirror {
    let mut mirror = Mirror::of(MySql::shared_of(version), name, "DO 0").await;
    mirror.check().await;
    mirror
}

fn migrations() -> impl Iterator<Item = &'static str> {
    [RAILS, DJANGO, FLYWAY, ONLINE, PARTITIONS].into_iter().flatten().copied()
}

/// The oracle needs the session's own settings back.
async fn migrate(mirror: &mut Mirror, migration: &str) {
    mirror.each(&["SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO'", migration]).await;
    mirror.reconnect().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_pipeline_keeps_the_mirror_equal_after_each() {
    let mut mirror = mirror_of(Version::V8_4, "migrating").await;
    let _running = mirror.spawn();
    for migration in migrations() {
        migrate(&mut mirror, migration).await;
        mirror.converges(ClickHouse::shared()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn so_does_one_that_was_stopped_during_all_of_them() {
    for (version, name) in [(Version::V8_4, "migrated"), (Version::MariaDb, "migrated_mariadb")] {
        let mut mirror = mirror_of(version, name).await;
        for migration in migrations() {
            migrate(&mut mirror, migration).await;
        }
        mirror.check().await;
    }
}
