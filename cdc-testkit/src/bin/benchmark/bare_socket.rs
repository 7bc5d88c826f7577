//! The most that the server can send: a reader that looks at nothing but packet lengths.
//!
//! `mysqlbinlog --raw` falls well short of this when events are small.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Instant,
};

/// Protocol 4.1 with login plugins, no limit on packets, utf8mb4, and root with no password.
const LOGIN: &[u8] = b"\x00\x82\x08\0\0\0\0\x40\x2d\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0root\0\0caching_sha2_password\0";

struct Socket(BufReader<TcpStream>);

impl Socket {
    fn send(&mut self, sequence: u8, payload: &[u8]) {
        let header = (payload.len() as u32 | u32::from(sequence) << 24).to_le_bytes();
        self.0.get_mut().write_all(&[&header, payload].concat()).unwrap();
    }

    /// Returns the packet's first byte, which is 0 for OK and for an event.
    fn skip_packet(&mut self) -> u8 {
        let mut start = [0; 5];
        self.0.read_exact(&mut start).unwrap();
        let mut left = u32::from_le_bytes([start[0], start[1], start[2], 0]) as usize - 1;
        while left > 0 {
            let available = self.0.fill_buf().unwrap().len().min(left);
            assert!(available > 0, "the server hung up");
            self.0.consume(available);
            left -= available;
        }
        start[4]
    }
}

/// The seconds that it takes to receive the log from the start of `file`.
pub(crate) fn seconds(address: &str, file: &str) -> f64 {
    let started = Instant::now();
    let mut socket =
        Socket(BufReader::with_capacity(256 << 10, TcpStream::connect(address).unwrap()));
    let _greeting = socket.skip_packet();
    for (sequence, request) in [(1, LOGIN), (0, b"\x03SET @source_binlog_checksum = 'CRC32'")] {
        socket.send(sequence, request);
        assert_eq!(socket.skip_packet(), 0);
    }
    // From offset 4, until the head, with no server id.
    socket.send(0, &[b"\x12\x04\0\0\0\x01\0\0\0\0\0", file.as_bytes()].concat());
    let end = std::iter::repeat_with(|| socket.skip_packet()).find(|first| *first != 0);
    assert_eq!(end, Some(0xfe));
    started.elapsed().as_secs_f64()
}
