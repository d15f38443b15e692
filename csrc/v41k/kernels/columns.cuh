// The global rows among which a token's indexer chooses: all that it can see, or those in its candidate blocks.
#pragma once

#include "common.cuh"

struct Columns {
  int visible;
  const int* blocks;  // rising and padded with -1, or null
  int block_count, block_size;

  DEVICE Columns(int position, int ratio, const int* candidates, int token, int block_count, int block_size)
      : visible((position + 1) / ratio),
        blocks(candidates ? candidates + static_cast<int64_t>(token) * block_count : nullptr),
        block_count(block_count),
        block_size(block_size) {}

  // No column from here on has a row.
  DEVICE int bound() const { return blocks ? min(visible, block_count * block_size) : visible; }

  // The row behind a column, or -1.
  DEVICE int row(int column) const {
    if (column >= bound()) return -1;
    return blocks ? row_within_bound(column) : column;
  }

  // It has no branch, so that the loads of several calls overlap.
  DEVICE int row_within_bound(int column) const {
    const int place = static_cast<uint32_t>(column) / block_size, block = blocks ? blocks[place] : place;
    const int row = column + (block - place) * block_size;
    return block >= 0 && row < visible ? row : -1;
  }
};
