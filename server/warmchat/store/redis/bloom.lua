-- Goes before each script that stores a message's words. `added` is their Bloom filter, in hex.
local function add_to_bloom(session, added)
  local held, parts = redis.call('HGET', session, 'bloom') or '', {}
  for start = 1, #added, 8 do
    local before = tonumber(held:sub(start, start + 7), 16) or 0
    parts[#parts + 1] = bit.tohex(bit.bor(before, tonumber(added:sub(start, start + 7), 16)))
  end
  redis.call('HSET', session, 'bloom', table.concat(parts))
end
