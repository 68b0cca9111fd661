-- Adds only what is missing, so a second demo harms nothing.
BEGIN;
CREATE TABLE IF NOT EXISTS demo_customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT, joined DATE NOT NULL);
CREATE TABLE IF NOT EXISTS demo_orders (
  id INTEGER PRIMARY KEY,
  customer INTEGER NOT NULL REFERENCES demo_customers (id),
  placed DATETIME NOT NULL,
  cents INTEGER NOT NULL,
  note TEXT
);
WITH RECURSIVE counter (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 5000)
INSERT OR IGNORE INTO demo_customers
SELECT n, 'Customer ' || n, CASE n % 4 WHEN 0 THEN 'Malmö' WHEN 1 THEN 'Kyoto' WHEN 2 THEN 'Lagos' END,
  date('2020-01-01', (n % 1500) || ' days')
FROM counter;
WITH RECURSIVE counter (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 200000)
INSERT OR IGNORE INTO demo_orders
SELECT n, n * 7919 % 5000 + 1, datetime('2024-01-01', (n * 131) || ' seconds'), n * 37 % 25000 + 99,
  CASE WHEN n % 10 = 0 THEN 'gift' END
FROM counter;
COMMIT;
