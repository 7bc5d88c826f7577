//! One column's type in Parquet, and its values until a row group ends.

use bytes::Bytes;
use cdc_core::{Column, DataType, Error, Result, Value};
use parquet::{
    basic::{LogicalType, Repetition, TimeUnit, Type as Physical},
    data_type::{
        self as stored, BoolType, ByteArray, ByteArrayType, DoubleType, FixedLenByteArrayType,
        FloatType, Int32Type, Int64Type,
    },
    errors::ParquetError,
    file::writer::SerializedColumnWriter,
    schema::types::{Type, TypePtr},
};

use crate::files::{fields, format::text};

/// The definition levels of a list, above 0 for NULL.
const EMPTY_LIST: i16 = 1;
const NULL_ELEMENT: i16 = 2;
const ELEMENT: i16 = 3;

pub(super) struct Buffer {
    values: Values,
    definitions: Vec<i16>,
    /// Only a list has them.
    repetitions: Option<Vec<i16>>,
}

enum Values {
    Bool(Vec<bool>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    /// Big-endian, which is the one form of a decimal that every Hive reads.
    Decimal {
        scale: i16,
        width: usize,
        bytes: Vec<u8>,
    },
    Binary {
        bytes: Vec<u8>,
        ends: Vec<usize>,
    },
}

/// The type of a column or of its elements, which is one that [`fields::type_of`] gives.
fn leaf(name: &str, data_type: &DataType) -> Result<(Type, Values), ParquetError> {
    let plain = |physical, logical, values| {
        let builder = Type::primitive_type_builder(name, physical).with_logical_type(logical);
        Ok((builder.build()?, values))
    };
    let binary = |logical| {
        plain(Physical::BYTE_ARRAY, logical, Values::Binary { bytes: vec![], ends: vec![] })
    };
    let int32 = |logical| plain(Physical::INT32, logical, Values::Int32(vec![]));
    let int64 = |logical| plain(Physical::INT64, logical, Values::Int64(vec![]));
    let decimal = |digits: u16, scale: i16| {
        let bits = (10u128.pow(digits.into()) - 1).ilog2() as usize + 2;
        let (digits, width) = (i32::from(digits), bits.div_ceil(8));
        let builder = Type::primitive_type_builder(name, Physical::FIXED_LEN_BYTE_ARRAY)
            .with_logical_type(Some(LogicalType::decimal(scale.into(), digits)))
            .with_precision(digits)
            .with_scale(scale.into())
            .with_length(width as i32);
        Ok((builder.build()?, Values::Decimal { scale, width, bytes: vec![] }))
    };
    match *data_type {
        DataType::Bool => plain(Physical::BOOLEAN, None, Values::Bool(vec![])),
        DataType::Int(bits @ ..32) => int32(Some(LogicalType::integer(bits as i8, true))),
        DataType::Int(32) => int32(None),
        DataType::Int(_) => int64(None),
        DataType::UInt(_) => decimal(20, 0),
        DataType::Float32 => plain(Physical::FLOAT, None, Values::Float(vec![])),
        DataType::Float64 => plain(Physical::DOUBLE, None, Values::Double(vec![])),
        DataType::Decimal(Some((digits, scale))) => decimal(digits, scale),
        DataType::Date => int32(Some(LogicalType::Date)),
        DataType::DateTime(_) => int64(Some(LogicalType::timestamp(false, TimeUnit::MICROS))),
        DataType::Timestamp(_) => int64(Some(LogicalType::timestamp(true, TimeUnit::MICROS))),
        DataType::Bytes => binary(None),
        DataType::Json => binary(Some(LogicalType::Json)),
        _ => binary(Some(LogicalType::String)),
    }
}

impl Buffer {
    pub(super) fn new(column: &Column) -> Result<(TypePtr, Self), ParquetError> {
        let group = |name, repetition, logical, inner: Type| {
            let builder = Type::group_type_builder(name).with_repetition(repetition);
            builder.with_logical_type(logical).with_fields(vec![inner.into()]).build()
        };
        let ((kind, values), repetitions) = match column.data_type() {
            DataType::Array(element) => {
                let (element, values) = leaf("element", element)?;
                let list = group("list", Repetition::REPEATED, None, element)?;
                let kind =
                    group(column.name(), Repetition::OPTIONAL, Some(LogicalType::List), list);
                ((kind?, values), Some(Vec::new()))
            }
            scalar => (leaf(column.name(), scalar)?, None),
        };
        Ok((kind.into(), Self { values, definitions: Vec::new(), repetitions }))
    }

    /// Returns the bytes that it took.
    #[inline]
    pub(super) fn push(&mut self, value: Value<'_>) -> Result<usize> {
        let Some(repetitions) = &mut self.repetitions else {
            let is_null = matches!(value, Value::Null);
            self.definitions.push((!is_null).into());
            return Ok(2 + if is_null { 0 } else { self.values.push(value)? });
        };
        let (start, mut bytes) = (self.definitions.len(), 0);
        match value {
            Value::Array(array) if array.iter().len() > 0 => {
                for element in array.iter() {
                    let is_null = matches!(element, Value::Null);
                    self.definitions.push(if is_null { NULL_ELEMENT } else { ELEMENT });
                    bytes += if is_null { 0 } else { self.values.push(element)? };
                }
            }
            Value::Array(_) => self.definitions.push(EMPTY_LIST),
            _ => self.definitions.push(0),
        }
        repetitions.push(0);
        repetitions.resize(self.definitions.len(), 1);
        Ok(bytes + 4 * (self.definitions.len() - start))
    }

    /// Leaves room for as much again, which saves growing to it.
    pub(super) fn take(&mut self) -> Self {
        fn take<T>(values: &mut Vec<T>) -> Vec<T> {
            std::mem::replace(values, Vec::with_capacity(values.len() + values.len() / 16))
        }
        let values = match &mut self.values {
            Values::Bool(values) => Values::Bool(take(values)),
            Values::Int32(values) => Values::Int32(take(values)),
            Values::Int64(values) => Values::Int64(take(values)),
            Values::Float(values) => Values::Float(take(values)),
            Values::Double(values) => Values::Double(take(values)),
            Values::Decimal { scale, width, bytes } => {
                Values::Decimal { scale: *scale, width: *width, bytes: take(bytes) }
            }
            Values::Binary { bytes, ends } => {
                Values::Binary { bytes: take(bytes), ends: take(ends) }
            }
        };
        let repetitions = self.repetitions.as_mut().map(take);
        Self { values, definitions: take(&mut self.definitions), repetitions }
    }

    pub(super) fn write_to(
        self,
        column: &mut SerializedColumnWriter<'_>,
    ) -> Result<(), ParquetError> {
        let repetitions = self.repetitions.as_deref();
        let mut out = Chunk { column, definitions: &self.definitions, repetitions };
        match self.values {
            Values::Bool(values) => out.write::<BoolType>(values),
            Values::Int32(values) => out.write::<Int32Type>(values),
            Values::Int64(values) => out.write::<Int64Type>(values),
            Values::Float(values) => out.write::<FloatType>(values),
            Values::Double(values) => out.write::<DoubleType>(values),
            Values::Decimal { width, bytes, .. } => {
                let bytes = Bytes::from(bytes);
                let values = bytes.chunks(width).map(|it| ByteArray::from(bytes.slice_ref(it)));
                out.write::<FixedLenByteArrayType>(values.map(Into::into).collect())
            }
            Values::Binary { bytes, ends } => {
                let (bytes, mut start) = (Bytes::from(bytes), 0);
                let value = |end| bytes.slice(std::mem::replace(&mut start, end)..end).into();
                out.write::<ByteArrayType>(ends.into_iter().map(value).collect())
            }
        }
    }
}

struct Chunk<'a, 'b> {
    column: &'a mut SerializedColumnWriter<'b>,
    definitions: &'a [i16],
    repetitions: Option<&'a [i16]>,
}

impl Chunk<'_, '_> {
    fn write<T: stored::DataType>(&mut self, values: Vec<T::T>) -> Result<(), ParquetError> {
        let writer = self.column.typed::<T>();
        writer.write_batch(&values, Some(self.definitions), self.repetitions).map(drop)
    }
}

#[inline(always)]
fn integer(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Int(number) => Some(number),
        Value::UInt(number) => number.try_into().ok(),
        Value::Date(date) => date.unix_days(),
        Value::DateTime(at) | Value::Timestamp(at) => at.unix_micros(),
        _ => None,
    }
}

impl Values {
    #[inline(always)]
    fn push(&mut self, value: Value<'_>) -> Result<usize> {
        fn add<T>(values: &mut Vec<T>, value: Option<T>) -> Option<usize> {
            values.push(value?);
            Some(size_of::<T>())
        }
        let bytes = match (self, value) {
            (Self::Bool(values), Value::Bool(truth)) => add(values, Some(truth)),
            (Self::Int32(values), _) => {
                add(values, integer(value).and_then(|it| it.try_into().ok()))
            }
            (Self::Int64(values), _) => add(values, integer(value)),
            (Self::Float(values), Value::Float32(number)) => add(values, Some(number)),
            (Self::Double(values), Value::Float64(number)) => add(values, Some(number)),
            (Self::Decimal { scale, width, bytes }, _) => {
                let number = match value {
                    Value::Decimal(text) => fields::unscaled(text, *scale),
                    Value::UInt(number) => Some(number.into()),
                    _ => None,
                };
                number.map(|it| bytes.extend(&it.to_be_bytes()[16 - *width..])).map(|()| *width)
            }
            (Self::Binary { bytes, ends }, _) => {
                let start = bytes.len();
                match value {
                    Value::Bytes(value) => bytes.extend_from_slice(value),
                    Value::Text(value) => bytes.extend_from_slice(value.as_bytes()),
                    _ => bytes.extend_from_slice(text::of(value, &mut Vec::new())?),
                }
                add(ends, Some(bytes.len())).map(|size| size + bytes.len() - start)
            }
            _ => None,
        };
        bytes.ok_or_else(|| Error::fatal(format!("{value} does not suit its column")))
    }
}
