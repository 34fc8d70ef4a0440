mod causes;
mod rates;
