//! Logical messages.

use cdc_core::{DateTime, Result, Value, model::Place};

use super::{CONNECTOR, Decoder, event_place, out_of_order};
use crate::{
    cursor::{ChangePlace, Lsn},
    pgoutput::Logical,
};

impl Decoder {
    pub(super) fn logical(&mut self, message: &Logical<'_>) -> Result<()> {
        let is_wanted = self.messages.is_match(&message.prefix);
        match (&mut self.open, message.is_transactional) {
            (Some(open), true) => {
                // The next record starts at its end, and its rows' places must not depend on this.
                let record = Lsn(message.end.0.saturating_sub(1));
                let place = ChangePlace { commit: open.begin.commit, record, row: 0 };
                if is_wanted && self.cursor.split_at.is_none_or(|split| split <= place) {
                    open.begin_events(&mut self.builder, &self.cursor, &self.database)?;
                    open.has_events = true;
                    self.add_message(message, event_place(place, 0))?;
                }
            }
            // It is a transaction of its own. A stream that starts at its end does not have it.
            (None, false) => {
                if is_wanted {
                    let details = [
                        ("connector", Value::Text(CONNECTOR)),
                        ("database", Value::Text(&self.database)),
                    ];
                    let at = DateTime::from_unix_micros(message.sent_at);
                    self.builder.begin(&format!("{:x}-m", message.end.0), at, details)?;
                    self.add_message(message, Place::new(0).in_record(message.end.0, 0))?;
                    self.builder.commit()?;
                }
                self.cursor.lsn = self.cursor.lsn.max(message.end);
            }
            _ => return Err(out_of_order()),
        }
        Ok(())
    }

    fn add_message(
        &mut self,
        Logical { prefix, content, .. }: &Logical<'_>,
        place: Place,
    ) -> Result<()> {
        self.builder.message(&self.no_table, place, prefix, None, Some(content), [])
    }
}
