-- Deletes a session and publishes that atomically. ARGV[1] is the expected last seq, or empty; the rest are pairs of
-- channel and message. Returns 1 if it was deleted, 0 if it did not exist, or -1 if its last seq is not ARGV[1].
local seq = redis.call('HGET', KEYS[1], 'seq')
if seq and ARGV[1] ~= '' and seq ~= ARGV[1] then
  return -1
end
if redis.call('UNLINK', unpack(KEYS)) == 0 then
  return 0
end
for index = 2, #ARGV, 2 do
  redis.call('PUBLISH', ARGV[index], ARGV[index + 1])
end
return 1
